"""What a gate's reference leaves for its candidates: its head, and each window's hidden states.

States are found by a hash of their window, so they serve any corpus or sample that has it. They
come in sets, one for each pass of the reference. A set has a file for each shard, and an index
that is written last.
"""

import contextlib
import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import polars as pl

from ray_eval.core.errors import BadScores
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.shards import Shard
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store

_HEAD = "head"
_MARKERS = "rescoring"
CHECKSUM_BYTES = 4
TOPS_BYTES = 12
INDEX = {
    "window": pl.UInt64(),
    "tokens_hash": pl.UInt64(),
    "file": pl.String(),
    "offset": pl.Int64(),
    "size": pl.Int64(),
}

Entry = tuple[int, int, str, int, int]
"""A row of the index."""


@dataclass(frozen=True)
class StoredHead:
    store: Store
    model: str
    """A hash of the model as it is run."""

    @property
    def folder(self) -> StorePath:
        return layout.cache("references", self.model)

    def exists(self) -> bool:
        return self.store.holds(self._file)

    def write(self, content: bytes) -> None:
        self.store.write(self._file, content + _checksum(content, 0))

    def read(self) -> bytes:
        return bytes(_checked(self.store, self._file, self.store.read(self._file) or b"", 0))

    def discard(self) -> None:
        """Deletes it with all the states, since they mean nothing under another head."""
        self.store.delete(self.folder)

    def begin_rescoring(self, occasion: object) -> datetime:
        """Discards it once for an occasion, so that a rescoring can be resumed. Returns when."""
        marker = layout.inside(self._markers, digest(occasion))
        with contextlib.suppress(ValueError):  # there is no marker, or it is damaged
            return datetime.fromisoformat((self.store.read(marker) or b"").decode())
        self.discard()
        now = datetime.now(UTC)
        self.store.write(marker, now.isoformat().encode())
        return now

    def end_rescoring(self) -> None:
        self.store.delete(self._markers)

    def paths_of(self, owners: set[str]) -> list[StorePath]:
        """Returns what goes when these results do: their sets, and with the last set the head."""
        sets = [name for name in self.store.entries(self.folder) if name not in (_HEAD, _MARKERS)]
        own = [name for name in sets if name.partition("-")[0] in owners]
        if own and own == sets:
            return [self.folder]
        return [layout.inside(self.folder, name) for name in own]

    @property
    def _file(self) -> StorePath:
        return layout.inside(self.folder, _HEAD)

    @property
    def _markers(self) -> StorePath:
        return layout.inside(self.folder, _MARKERS)


class Kept(NamedTuple):
    """What the row of each token holds, in this order."""

    states: bool
    tops: bool
    """Its log-prob and its likeliest token, which are all that a server is compared with."""

    def token_bytes(self, state_bytes: int) -> int:
        return (state_bytes if self.states else 0) + (TOPS_BYTES if self.tops else 0)

    def lacks(self, head: StoredHead) -> bool:
        return self.states and not head.exists()


@dataclass(frozen=True)
class StateSet:
    head: StoredHead
    path: StorePath
    kept: Kept

    def exists(self) -> bool:
        return bool(self.head.store.entries(self.path))

    def is_indexed(self) -> bool:
        return self.head.store.holds(self._index_file)

    def shard_folder(self, way: str) -> StorePath:
        """The pass keeps its shards here, so that they do not outlast their states."""
        return layout.inside(self.path, f"shards-{way}")

    def write(self, shard: Shard, windows: Sequence[tuple[int, int, bytes]]) -> list[Entry]:
        """Takes each window's hash, its document's hash and its states."""
        entries = []
        content = []
        offset = 0
        for window, document, states in windows:
            size = len(states) + CHECKSUM_BYTES
            entries.append((window, document, _file_name(shard), offset, size))
            content += [states, _checksum(states, window)]
            offset += size
        self.head.store.write(layout.inside(self.path, _file_name(shard)), b"".join(content))
        return entries

    def write_index(self, index: pl.DataFrame) -> None:
        self.head.store.write_parquet(self._index_file, index.to_arrow())

    def missing(self, shards: Sequence[Shard]) -> set[Shard]:
        """Returns the shards without their states, and one to write the head if that is gone."""
        index = self._index()
        files = set(self.head.store.sizes(self.path)) if index is None else self._intact(index)
        missing = {shard for shard in shards if _file_name(shard) not in files}
        return missing | {shards[0]} if self.kept.lacks(self.head) else missing

    def windows(self) -> pl.DataFrame:
        """Returns the index, with full paths. A document that has lost some states is left out."""
        index = self._index()
        if index is None:
            return pl.DataFrame(schema=INDEX)
        is_intact = pl.col("file").is_in(self._intact(index))
        whole = index.filter(is_intact.all().over("tokens_hash"))
        return whole.with_columns(file=f"{self.path}/" + pl.col("file"))

    @property
    def _index_file(self) -> StorePath:
        return layout.inside(self.path, "index.parquet")

    def _index(self) -> pl.DataFrame | None:
        """Deletes one that is damaged, so that its pass is made again."""
        if not self.is_indexed():
            return None
        index = self.head.store.read_parquet(self._index_file)
        if index is None:
            self.head.store.delete(self._index_file)
            return None
        return pl.DataFrame(index)

    def _intact(self, index: pl.DataFrame) -> set[str]:
        sizes = self.head.store.sizes(self.path)
        expected = index.group_by("file").agg(pl.sum("size"))
        return {file for file, size in expected.iter_rows() if sizes.get(file) == size}


@dataclass(frozen=True)
class StoredStates:
    """All the sets of one reference under one way of cutting windows."""

    head: StoredHead
    scoring: str
    """A hash of how it scores a document."""
    owner: str
    """The id of its full result, with which its new sets are forgotten."""
    kept: Kept

    def set_for(self, corpus_key: str, shard_tokens: int) -> StateSet:
        return self._set(f"{self.owner}-{self.scoring}-{digest([corpus_key, shard_tokens])[:16]}")

    def windows(self) -> pl.DataFrame:
        """Returns the rows of all indexes, with the owner's last."""
        names = [name for name in self.head.store.entries(self.head.folder) if self.scoring in name]
        names.sort(key=lambda name: name.startswith(self.owner))
        indexes = self.head.store.each(lambda name: self._set(name).windows(), names)
        return pl.concat([pl.DataFrame(schema=INDEX), *indexes])

    def read(self, windows: Sequence[int], cache_key: str) -> bytes:
        """Returns their states, end to end. The indexes are read once for each `cache_key`."""
        wanted = pl.DataFrame({"window": pl.Series(windows, dtype=pl.UInt64)})
        found = wanted.join(_windows_of(self, cache_key), "window", "left", maintain_order="left")
        if found["file"].has_nulls():
            raise _damaged(self.head.store, self.head.folder)
        # Windows that lie one after another are read at once.
        is_apart = pl.col("offset").ne_missing((pl.col("offset") + pl.col("size")).shift())
        is_apart |= pl.col("file").ne_missing(pl.col("file").shift())
        runs = found.with_columns(run=is_apart.cum_sum()).partition_by("run")
        return b"".join(part for run in self.head.store.each(self._read_run, runs) for part in run)

    def _read_run(self, run: pl.DataFrame) -> list[memoryview]:
        store = self.head.store
        file, start = run.select("file", "offset").row(0)
        content = memoryview(store.read(file, start, int(run["size"].sum())) or b"")
        return [
            _checked(store, file, content[offset - start : offset - start + size], window)
            for window, offset, size in run.select("window", "offset", "size").iter_rows()
        ]

    def _set(self, name: str) -> StateSet:
        return StateSet(self.head, layout.inside(self.head.folder, name), self.kept)


@functools.lru_cache(2)
def _windows_of(states: StoredStates, cache_key: str) -> pl.DataFrame:
    return states.windows().unique("window", keep="last")


def _file_name(shard: Shard) -> str:
    return shard.name.replace(".parquet", ".states")


def _checksum(content: bytes | memoryview, window: int) -> bytes:
    """It starts from the window's hash, so another window's states do not pass."""
    return zlib.crc32(content, window % 2**32).to_bytes(CHECKSUM_BYTES)


def _checked(store: Store, file: StorePath, stored: bytes | memoryview, window: int) -> memoryview:
    content = memoryview(stored)[:-CHECKSUM_BYTES]
    if stored[-CHECKSUM_BYTES:] != _checksum(content, window):
        store.delete(file)
        raise _damaged(store, file)
    return content


def _damaged(store: Store, path: StorePath) -> BadScores:
    return BadScores(
        f"the reference's {store.locate(path)} is missing or damaged. Run the job again, which "
        "rebuilds that part."
    )
