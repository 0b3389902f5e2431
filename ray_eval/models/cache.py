"""Each node's copy of the checkpoints that live in buckets or have to be made, bounded in size."""

import fcntl
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pyarrow import fs

from ray_eval.core.errors import EvaluationError
from ray_eval.core.files import Location, cache_folder, patiently, unseen
from ray_eval.core.fingerprints import digest, release
from ray_eval.models.conversion import Held, make
from ray_eval.models.scripts import ScriptFinder
from ray_eval.models.sources import (
    FolderSource,
    HubSource,
    Made,
    NoSource,
    Source,
    folders_of,
    inputs_of,
    templates_of,
)


@dataclass(frozen=True)
class CheckpointCache:
    limit_gb: float
    patience: float = 0
    occasion: str = ""
    """Unless empty, a copy that was made for another occasion is made again."""
    scripts: ScriptFinder = field(default_factory=ScriptFinder, compare=False)

    @contextmanager
    def hold(self, source: Source) -> Iterator[Held]:
        """Makes the source loadable on this node, and keeps its copy from eviction meanwhile."""
        if isinstance(source, NoSource):
            yield "", None
        elif isinstance(source, HubSource):
            yield source.repository, source.fingerprint
        elif isinstance(source, FolderSource) and source.folder.is_local:
            if not source.folder.is_folder():
                raise EvaluationError(unseen(source.folder))
            yield str(source), None
        else:
            copy = cache_folder() / "checkpoints" / _name_of(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with _locked(copy.with_suffix(".in-use"), fcntl.LOCK_SH):
                self._fetch(copy, source)
                is_file = isinstance(source, FolderSource) and source.file
                # Equal files share a copy, which has the name of the one that came first.
                yield str(min(copy.iterdir()) if is_file else copy), None

    def prefetch(self, source: Source) -> None:
        with self.hold(source):
            pass

    def _fetch(self, copy: Path, source: FolderSource | Made) -> None:
        with _locked(copy.with_suffix(".download"), fcntl.LOCK_EX):
            if not self._is_current(copy):
                self._write(copy, source)
        copy.with_suffix(".size").touch()

    def _is_current(self, copy: Path) -> bool:
        if not self.occasion:
            return copy.exists()
        made_for = copy.with_suffix(".occasion")
        return copy.exists() and made_for.exists() and made_for.read_text() == self.occasion

    def _write(self, copy: Path, source: FolderSource | Made) -> None:
        draft = copy.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        if isinstance(source, FolderSource):
            self._download(copy, draft, source)
        else:
            self._make(copy, draft, source)
        if any(folder.has_changed() for folder in folders_of(source)):
            raise EvaluationError(f"{source} changed while the job ran. Run the job again.")
        if copy.exists():  # renamed, so that half a copy never has the name of a whole one
            shutil.rmtree(copy.rename(copy.with_suffix(f".{uuid.uuid4().hex}")))
        draft.rename(copy)
        copy.with_suffix(".occasion").write_text(self.occasion)

    def _download(self, copy: Path, draft: Path, source: FolderSource) -> None:
        self._book(copy, source, sum(size for _, size in source.sizes))
        for name, _ in source.sizes:
            patiently(partial(_copy, source.folder / name, draft / name), self.patience, source)

    def _make(self, copy: Path, draft: Path, source: Made) -> None:
        """Its size is known only afterwards, so the cache may overflow by that much meanwhile."""
        try:
            with ExitStack() as held:
                inputs = [held.enter_context(self.hold(one)) for one in inputs_of(source)]
                make(source, inputs, draft)
            self._book(copy, source, sum(Location(str(draft)).files(recursive=True).values()))
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _book(self, copy: Path, source: Source, needed: int) -> None:
        if needed > self.limit_gb * 1e9:
            raise EvaluationError(
                f"{source} has {needed / 1e9:.3g} GB, and a node's cache holds "
                f"{self.limit_gb:.3g} GB. Raise checkpoint_cache_gb."
            )
        while not _reserve(copy, needed, self.limit_gb * 1e9):
            time.sleep(1)  # until the copies that fill the cache have been loaded


def _name_of(source: FolderSource | Made) -> str:
    """Another release may have merged or restored it otherwise."""
    return digest([release(), source.fingerprint, templates_of(source)])


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    # The kernel drops the lock of a process that is killed.
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


def _reserve(copy: Path, needed: int, limit_bytes: float) -> bool:
    """Evicts the copies used longest ago, and books room for this one if that makes enough."""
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
    """Returns the bytes freed, which are none if the copy is in use."""
    try:
        with _locked(booking.with_suffix(".in-use"), fcntl.LOCK_EX | fcntl.LOCK_NB):
            copy = booking.with_suffix("")
            draft = booking.with_suffix(".draft")
            if copy.exists():
                copy.rename(draft)  # so that half a copy never has the name of a whole one
            shutil.rmtree(draft, ignore_errors=True)
            freed = _booked(booking)
            booking.unlink()
            return freed
    except BlockingIOError:
        return 0


def _copy(file: Location, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    fs.copy_files(
        file.path,
        str(target),
        source_filesystem=file.filesystem,
        destination_filesystem=fs.LocalFileSystem(),
        chunk_size=64 * 2**20,
    )
