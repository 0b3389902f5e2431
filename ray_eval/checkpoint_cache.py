"""Each node's copy of the checkpoints that live in buckets, bounded in size."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

from ray_eval.errors import EvaluationError
from ray_eval.files import cache_folder, patiently, unseen
from ray_eval.models import FolderSource, HubSource, Source


@dataclass(frozen=True)
class CheckpointCache:
    limit_gb: float
    patience: float = 0

    @contextmanager
    def hold(self, source: Source) -> Iterator[tuple[str, str | None]]:
        """The name and revision to give to a loader. A copy is not evicted inside the block."""
        if isinstance(source, HubSource):
            yield source.repository, source.fingerprint
        elif source.folder.is_local:
            if not source.folder.is_folder():
                raise EvaluationError(unseen(source.folder))
            yield str(source), None
        else:
            copy = cache_folder() / "checkpoints" / source.fingerprint
            copy.parent.mkdir(parents=True, exist_ok=True)
            with _locked(copy.with_suffix(".in-use"), fcntl.LOCK_SH):
                self._fetch(copy, source)
                # Equal GGUF files share a copy, which has the name of the one that came first.
                yield str(min(copy.iterdir()) if source.gguf else copy), None

    def prefetch(self, source: Source) -> None:
        with self.hold(source):
            pass

    def _fetch(self, copy: Path, source: FolderSource) -> None:
        with _locked(copy.with_suffix(".download"), fcntl.LOCK_EX):
            if not copy.exists():
                while not _reserve(copy, source, round(self.limit_gb * 1e9)):
                    time.sleep(1)  # until the copies that fill the cache have been loaded
                patiently(lambda: _download(copy, source), self.patience)
        copy.with_suffix(".size").touch()


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    # The kernel drops the lock of a process that is killed.
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


def _reserve(copy: Path, source: FolderSource, limit_bytes: int) -> bool:
    """Evicts the copies used longest ago, and books room for this one if that makes enough."""
    needed = sum(size for _, size in source.sizes)
    if needed > limit_bytes:
        raise EvaluationError(
            f"{source} has {needed / 1e9:.3g} GB, and a node's cache holds "
            f"{limit_bytes / 1e9:.3g} GB. Raise checkpoint_cache_gb."
        )
    booking = copy.with_suffix(".size")
    with _locked(copy.with_name("bookings"), fcntl.LOCK_EX):
        others = sorted(set(copy.parent.glob("*.size")) - {booking}, key=_last_used)
        total = needed + sum(map(_booked, others))
        for other in others:
            if total > limit_bytes:
                total -= _evict(other)
        if total <= limit_bytes:
            booking.write_text(str(needed))
    return total <= limit_bytes


def _last_used(booking: Path) -> int:
    return booking.stat().st_mtime_ns


def _booked(booking: Path) -> int:
    return int(booking.read_text() or 0)


def _evict(booking: Path) -> int:
    """The bytes freed, which are none if the copy is in use."""
    try:
        with _locked(booking.with_suffix(".in-use"), fcntl.LOCK_EX | fcntl.LOCK_NB):
            copy, draft = booking.with_suffix(""), booking.with_suffix(".draft")
            if copy.exists():
                copy.rename(draft)  # so that half a copy never has the name of a whole one
            shutil.rmtree(draft, ignore_errors=True)
            freed = _booked(booking)
            booking.unlink()
            return freed
    except BlockingIOError:
        return 0


def _download(copy: Path, source: FolderSource) -> None:
    draft = copy.with_suffix(".draft")
    draft.mkdir(exist_ok=True)
    for name, _ in source.sizes:
        file = source.folder / name
        fs.copy_files(
            file.path,
            str(draft / name),
            source_filesystem=file.filesystem,
            destination_filesystem=fs.LocalFileSystem(),
            chunk_size=64 * 2**20,
        )
    if source.has_changed():
        raise EvaluationError(f"{source} changed while the job ran. Run the job again.")
    draft.rename(copy)
