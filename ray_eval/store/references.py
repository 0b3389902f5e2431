"""What a gate's reference leaves for its candidates: its head, and its states shard by shard."""

import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ray_eval.core.errors import BadScores
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.shards import Shard
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Store

_SEAL_BYTES = 4


@dataclass(frozen=True)
class StoredHead:
    store: Store
    model: str
    """A hash of the model as it is run."""

    def exists(self) -> bool:
        return self.store.holds(self._file)

    def write(self, content: bytes) -> None:
        _write_sealed(self.store, self._file, content, 0)

    def read(self) -> bytes:
        return _read_sealed(self.store, self._file, 0)

    @property
    def _file(self) -> StorePath:
        return layout.cache("references", self.model, "head")


@dataclass(frozen=True, kw_only=True)
class StoredStates(ShardFolder):
    """Shards that stay, each with a file of states that was written before it."""

    head: StoredHead

    @classmethod
    def beside(
        cls, head: StoredHead, evaluation_id: str, way: str, needless: tuple[StorePath, ...]
    ) -> "StoredStates":
        path = layout.cache("references", head.model, f"{evaluation_id}-{way}")
        return cls(head.store, path, needless, head=head)

    def for_a_round(self) -> Self:
        return replace(self, needless_after=())

    def missing(self, shards: Sequence[Shard]) -> set[Shard]:
        """Also takes back the shards that have lost their states, or the head that they wrote."""
        files = self.store.sizes(self.path)
        widths = {s: (files.get(_states_name(s), 0) - _SEAL_BYTES) / s.targets for s in shards}
        # A file that was truncated or replaced has another number of bytes a token than most.
        whole = max(statistics.multimode(w for w in widths.values() if w >= 1), default=1)
        left = {s for s in shards if s.name not in files or widths[s] != whole}
        if not self.head.exists():
            left.add(shards[0])
        for shard in left:
            if shard.name in files:
                self.discard(shard)
        return left

    def write_states(self, shard: Shard, states: bytes, seal: int) -> None:
        _write_sealed(self.store, layout.inside(self.path, _states_name(shard)), states, seal)

    def read_states(self, shard: Shard, seal: int) -> bytes:
        return _read_sealed(self.store, layout.inside(self.path, _states_name(shard)), seal)

    def start_afresh(self, occasion: object) -> None:
        """Once for an occasion, so that a rescoring that was interrupted resumes."""
        marker = layout.inside(self.path, f"afresh-{digest(occasion)}")
        if not self.store.holds(marker):
            # Also the states that were stored for this evaluation with other measures.
            home, _, name = self.path.rpartition("/")
            for other in self.store.locate(StorePath(home)).entries():
                if other.partition("-")[0] == name.partition("-")[0]:
                    self.store.delete(layout.inside(StorePath(home), other))
            _write_sealed(self.store, marker, b"", 0)


def _states_name(shard: Shard) -> str:
    return shard.name.replace(".parquet", ".states")


def _write_sealed(store: Store, file: StorePath, content: bytes, seal: int) -> None:
    """The bytes, and then their checksum, which starts from the seal."""
    store.write(file, content + zlib.crc32(content, seal).to_bytes(_SEAL_BYTES))


def _read_sealed(store: Store, file: StorePath, seal: int) -> bytes:
    whole = store.read(file) or b""
    content = whole[:-_SEAL_BYTES]
    if whole[-_SEAL_BYTES:] != zlib.crc32(content, seal).to_bytes(_SEAL_BYTES):
        store.delete(file)
        raise BadScores(
            f"the reference's {store.locate(file)} is missing or damaged. Run the job again, which "
            "rebuilds that part."
        )
    return content
