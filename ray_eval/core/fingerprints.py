"""Hashes that say whether two things are the same."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ray_eval.core.files import SETTLING_SECONDS, Location, cache_folder
from ray_eval.core.memory import InMemory

_CHECKSUM = "checksum"

_shared: dict[str, str] = {}
_fresh: set[str] | None = None
"""While nothing is trusted, what has been computed since."""


def digest(value: object) -> str:
    """A short hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def checksums(files: Iterable[Location]) -> list[str]:
    """One for each file's content: the bucket's own, or a SHA-256 that is remembered."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(_checksum, files))


def _checksum(file: Location) -> str:
    if isinstance(file, InMemory):
        return hashlib.sha256(file.read()).hexdigest()
    return _hash(file) if file.is_local else _ask(file)


def _ask(file: Location) -> str:
    with file.open() as opened:
        facts = opened.metadata()
    # S3 gives an ETag. Google gives an MD5, or only a CRC for a composed object.
    checksum = facts.get("ETag") or facts.get("md5Hash") or facts["crc32c"]
    return str(checksum.decode().strip('"'))


def _hash(file: Location) -> str:
    path = Path(file.path).resolve()
    stat = path.stat()
    # The change time catches a copy that keeps the size and the modification time.
    key = [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def compute() -> str:
        with path.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    is_settled = time.time() - stat.st_ctime > SETTLING_SECONDS
    return remembered("hashes", key, compute) if is_settled else compute()


def remembered(kind: str, key: object, compute: Callable[[], str], *, always: bool = False) -> str:
    """Computes a text once on this machine, or on those that share what they remember."""
    memo = Memo(kind, key)
    name = f"{kind}/{memo.file.name}"
    text = _shared[name] if name in _shared else memo.read()
    if text is None or (_fresh is not None and name not in _fresh and not always):
        memo.write(text := compute())
    if _fresh is not None:
        _fresh.add(name)
    _shared[name] = text
    return text


@contextlib.contextmanager
def sharing_memory(file: Location, afresh: bool = False) -> Iterator[None]:
    """Keeps what the block remembers in a store's file too, since a night's driver may be new.

    With `afresh`, all that it asks for is computed again.
    """
    global _fresh
    _shared.clear()
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        saved = json.loads(file.read())
        # An earlier version has no checksum here, and could take an emptied file for a hash.
        if saved.pop(_CHECKSUM, None) in (None, digest(saved)):
            _shared.update({k: v for k, v in saved.items() if v or not k.startswith("hashes/")})
    known = _shared.copy()
    _fresh = set() if afresh else None
    try:
        yield
    finally:
        _fresh = None
    if _shared != known:
        with contextlib.suppress(OSError):
            file.write(json.dumps(_shared | {_CHECKSUM: digest(_shared)}).encode())


@dataclass(unsafe_hash=True)
class Memo:
    """A text that this machine keeps. The key must hold all that it depends on."""

    file: Location

    def __init__(self, kind: str, key: object) -> None:
        self.file = Location(str(cache_folder().absolute() / kind / digest(key)))

    def read(self) -> str | None:
        """None if there is none, or if its file is no longer as it was written."""
        with contextlib.suppress(OSError, UnicodeDecodeError):
            checksum, _, text = self.file.read().decode().partition("\n")
            return text if checksum == digest(text) else None
        return None

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a read-only home costs only time
            self.file.write(f"{digest(text)}\n{text}".encode())
