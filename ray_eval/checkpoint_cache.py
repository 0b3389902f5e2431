"""Each node's copy of the checkpoints that live in buckets, bounded in size."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

from ray_eval.errors import EvaluationError
from ray_eval.files import cache_folder
from ray_eval.models import FolderSource, HubSource, Source


@contextmanager
def on_this_node(source: Source, limit_bytes: int) -> Iterator[tuple[str, str | None]]:
    """The name and revision to give to a loader. A copy is not evicted inside the block."""
    if isinstance(source, HubSource):
        yield source.repository, source.fingerprint
        return
    if source.folder.is_local:
        yield source.folder.path, None
        return
    root = cache_folder() / "checkpoints"
    root.mkdir(parents=True, exist_ok=True)
    copy = root / source.fingerprint
    with _locked(copy.with_suffix(".in-use"), fcntl.LOCK_SH):
        with _locked(copy.with_suffix(".download"), fcntl.LOCK_EX):
            if not copy.exists():
                while not _reserve(copy, source, limit_bytes):
                    time.sleep(1)  # until the copies that fill the cache have been loaded
                _download(copy, source)
        copy.with_suffix(".size").touch()
        yield str(copy), None


def prefetch(source: Source, limit_bytes: int) -> None:
    with on_this_node(source, limit_bytes):
        pass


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
