"""Committed shards, which are a job's only record of its progress."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

import polars as pl
import pyarrow as pa

from ray_eval.corpus.shards import Shard
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store


@dataclass(frozen=True)
class ShardFolder:
    """The shards of one way of scoring an evaluation."""

    store: Store
    path: StorePath
    needless_after: tuple[StorePath, ...] = ()
    """The folders that its result makes needless."""

    @classmethod
    def of(
        cls, store: Store, key: str, labels: Sequence[str], replaces: datetime | None, way: str
    ) -> Self:
        """`labels` name the optional outputs, and `replaces` is when the stored row was made."""
        roots = layout.shard_roots(key, labels)
        return cls(store, layout.inside(layout.generation(roots[-1], replaces), way), tuple(roots))

    def for_a_round(self) -> Self:
        """Returns it for a pass whose end makes no other folder needless."""
        return replace(self, needless_after=(self.path,))

    def missing(self, shards: Sequence[Shard]) -> set[Shard]:
        committed = self.store.sizes(self.path)
        return {shard for shard in shards if shard.name not in committed}

    def exists(self) -> bool:
        return bool(self.store.sizes(self.path))

    def holds(self, shard: Shard) -> bool:
        return self.store.holds(self._file(shard))

    def commit(self, shard: Shard, sums: pa.Table) -> None:
        self.store.write_parquet(self._file(shard), sums)

    def read(self, shard: Shard) -> pa.Table | None:
        """Returns None if it is missing or damaged."""
        return self.store.read_parquet(self._file(shard))

    def discard(self, shard: Shard) -> None:
        self.store.delete(self._file(shard))

    def clear_up(self) -> None:
        for folder in self.needless_after:
            self.store.delete(folder)

    def note_documents(self, documents: pl.Series) -> None:
        """Notes which documents are being scored, where that is not all."""
        self.store.write_parquet(self._note, documents.to_frame("document").to_arrow())

    def noted_documents(self) -> pl.Series | None:
        noted = self.store.read_parquet(self._note)
        return None if noted is None else pl.Series(noted["document"])

    def note_suspect(self, shard: Shard, suspect: str) -> None:
        self.store.write(self._file(shard, ".suspect"), suspect.encode())

    def suspect(self, shard: Shard) -> str | None:
        content = self.store.read(self._file(shard, ".suspect"))
        return content.decode() if content else None

    @property
    def _note(self) -> StorePath:
        return StorePath(f"{self.path}-round.parquet")

    def _file(self, shard: Shard, suffix: str = "") -> StorePath:
        return layout.inside(self.path, shard.name + suffix)


def discard_leftovers(store: Store, key: str, labels: Sequence[str] = ()) -> None:
    """A job that was killed just after it wrote a result or comparison has left its shards."""
    for root in layout.shard_roots(key, labels):
        store.delete(layout.generation(root, None))
