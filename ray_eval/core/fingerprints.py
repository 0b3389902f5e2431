"""Hashes that say whether two things are the same."""

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ray_eval.core.files import SETTLING_SECONDS, InMemory, Location, cache_folder

_CHECKSUM = "checksum"
_RELEASE = "release-"

_shared: dict[str, str] = {}
"""The remembered texts that this process has met, which `sharing_memory` keeps in a store."""
_recomputed: set[str] | None = None
"""While no remembered text is trusted, this names those that have been computed again."""


def digest(value: object) -> str:
    """Returns a short hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def release() -> str:
    """Hashes this package's code. Its version number would miss an install from git."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def checksums(files: Iterable[Location]) -> list[str]:
    """Returns a checksum of each file: the bucket's own, or a SHA-256 that is remembered."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(_checksum, files))


def _checksum(file: Location) -> str:
    if isinstance(file, InMemory):
        return hashlib.sha256(file.read()).hexdigest()
    return _hash(file) if file.is_local else _checksum_in_bucket(file)


def _checksum_in_bucket(file: Location) -> str:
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

    is_fresh = time.time() - stat.st_ctime <= SETTLING_SECONDS
    return compute() if is_fresh else remembered("hashes", key, compute, form="[0-9a-f]{64}")


def remembered(
    kind: str, key: object, compute: Callable[[], str], *, form: str = "", always: bool = False
) -> str:
    """Computes a text once on this machine, or on those that share what they remember.

    Only a plain fact is taken from another release, and only if it matches the pattern `form`.
    With `always`, the text is trusted even while everything else is computed afresh.
    """
    memo = Memo(kind, key, is_fact=bool(form))
    name = memo.name
    text = _shared[name] if name in _shared else memo.read()
    is_trusted = always or _recomputed is None or name in _recomputed
    if text is None or not is_trusted or (form and not re.fullmatch(form, text)):
        text = compute()
        memo.write(text)
    if _recomputed is not None:
        _recomputed.add(name)
    _shared[name] = text
    return text


@contextlib.contextmanager
def sharing_memory(file: Location, afresh: bool = False) -> Iterator[None]:
    """Keeps what the block remembers in a store's file too, since the next driver may be new.

    With `afresh`, all that the block asks for is computed again.
    """
    global _recomputed
    saved = _read_shared(file)
    _shared.clear()
    _shared.update(saved)
    _recomputed = set() if afresh else None
    try:
        yield
    finally:
        _recomputed = None
    if _shared != saved:
        with contextlib.suppress(OSError):
            file.write(json.dumps(_shared | {_CHECKSUM: digest(_shared)}).encode())


def _read_shared(file: Location) -> dict[str, str]:
    """A file that is absent or damaged costs only time."""
    try:
        texts = dict(json.loads(file.read()))
    except (OSError, ValueError, TypeError):
        return {}
    checksum = texts.pop(_CHECKSUM, None)
    if checksum != digest(texts):
        return {}
    own = _RELEASE + release()
    return {k: text for k, text in texts.items() if k.startswith(own) or not k.startswith(_RELEASE)}


@dataclass(unsafe_hash=True)
class Memo:
    """A text that this machine keeps. The key must hold all that it depends on, but the code."""

    name: str
    file: Location

    def __init__(self, kind: str, key: object, *, is_fact: bool = False) -> None:
        """Each release keeps its own, unless it is a fact that no change of code could alter."""
        folder = kind if is_fact else f"{_RELEASE}{release()}/{kind}"
        self.name = f"{folder}/{digest(key)}"
        self.file = Location(str(cache_folder().absolute() / self.name))

    def read(self) -> str | None:
        """Returns None if there is no text, or if its file is no longer as it was written."""
        with contextlib.suppress(OSError, UnicodeDecodeError):
            checksum, _, text = self.file.read().decode().partition("\n")
            return text if checksum == digest(text) else None
        return None

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a read-only home costs only time
            self.file.write(f"{digest(text)}\n{text}".encode())
