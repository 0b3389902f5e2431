"""The sums of scored documents, kept by each one's hash for any evaluation that has it again.

They come in sets, one for each pass of the model. A set's index is written last, and marks it as
whole. It stays for as long as some evaluation has left its mark on it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import polars as pl
import pyarrow as pa

from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store

_INDEX = "index.parquet"
_MARK = "used-by-"
_HELD = {
    "tokens_hash": pl.UInt64(),
    **dict.fromkeys(["document", "first_file", "last_file"], pl.Int64()),
    "nll": pl.Float64(),
    "kept_at": pl.Datetime("us", "UTC"),
    "set": pl.String(),
}


class LostSums(Exception):
    """A file was missing or damaged, and its set has been dropped."""


@dataclass(frozen=True)
class KeptSums:
    """Holds those of one model and protocol, as rows of shards."""

    store: Store
    path: StorePath
    columns: tuple[str, ...] | None
    """Those to keep, where shards have them. None keeps all, with each token's values."""

    @classmethod
    def of(cls, store: Store, key: str, columns: tuple[str, ...] | None) -> Self:
        return cls(store, layout.sums(key, by_token=columns is None), columns)

    def sets(self) -> list[str]:
        files = self.store.sizes(self.path, recursive=True)
        return [name.partition("/")[0] for name in files if name.endswith(f"/{_INDEX}")]

    def holds(self, name: str) -> bool:
        return self.store.read_parquet(self._file(name, _INDEX), []) is not None

    def write(self, name: str, user: str, groups: Iterable[list[pa.Table]]) -> None:
        self.store.delete(self._file(name, _INDEX))
        self.mark([name], user)
        held = []
        for number, shards in enumerate(groups):
            # A pass that an earlier format began has shards with fewer columns.
            rows = pa.concat_tables(map(self._kept, shards), promote_options="default")
            self.store.write_parquet(self._file(name, f"{number:06}.parquet"), rows)
            sums = pl.DataFrame(rows.select(["tokens_hash", "document", "nll"]))
            held.append(sums.with_columns(file=pl.lit(number, pl.Int64)))
        documents = pl.concat(held).group_by("tokens_hash", "document", maintain_order=True)
        index = documents.agg(
            first_file=pl.min("file"), last_file=pl.max("file"), nll=pl.sum("nll")
        )
        index = index.with_columns(kept_at=datetime.now(UTC))
        self.store.write_parquet(self._file(name, _INDEX), index.to_arrow())

    def find(self, hashes: pl.Series, sets: Iterable[str]) -> pl.DataFrame:
        """Returns a row for each that is held, with its `nll`, its `set` and its `document`."""
        wanted = hashes.to_frame("tokens_hash")
        found = [pl.DataFrame(schema=_HELD)]
        for name in sets:
            index = self.store.read_parquet(self._file(name, _INDEX))
            if index is not None:
                held = pl.DataFrame(index).join(wanted, "tokens_hash", "semi")
                found.append(held.with_columns(set=pl.lit(name)))
        newest_last = pl.concat(found).sort("kept_at", "document", descending=[False, True])
        return newest_last.unique("tokens_hash", keep="last")

    def read(self, name: str, number: int) -> pl.DataFrame:
        rows = self.store.read_parquet(self._file(name, f"{number:06}.parquet"))
        if rows is None:
            self.store.delete(self._file(name, _INDEX))
            raise LostSums
        return pl.DataFrame(rows)

    def read_set(self, name: str) -> pl.DataFrame:
        index = self.store.read_parquet(self._file(name, _INDEX))
        if index is None:
            raise LostSums
        files = range(index["last_file"].to_numpy().max() + 1)
        return pl.concat((self.read(name, number) for number in files), how="diagonal")

    def mark(self, sets: Iterable[str], user: str) -> None:
        self.store.each(lambda name: self.store.write(self._file(name, _MARK + user), b""), sets)

    def release(self, user: str, but: Iterable[str]) -> None:
        spared = tuple(layout.inside(self.path, f"{name}/") for name in but)
        for path in released(self.store, self.path, {user}):
            if not f"{path}/".startswith(spared):
                self.store.delete(path)

    def _kept(self, shard: pa.Table) -> pa.Table:
        names = shard.column_names
        return shard.select([name for name in self.columns or names if name in names])

    def _file(self, name: str, file: str) -> StorePath:
        return layout.inside(self.path, f"{name}/{file}")


def released(store: Store, folder: StorePath, users: set[str]) -> Iterator[StorePath]:
    """Yields what goes when these evaluations do: their marks, or the sets that have no other."""
    marks: dict[str, set[str]] = {}
    for name in store.sizes(folder, recursive=True):
        home, is_mark, user = name.partition(f"/{_MARK}")
        if is_mark:
            marks.setdefault(home, set()).add(user)
    for home, own in marks.items():
        if own <= users:
            yield layout.inside(folder, home)
        else:
            yield from (layout.inside(folder, f"{home}/{_MARK}{user}") for user in own & users)
