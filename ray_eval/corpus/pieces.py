"""A corpus's files, and the pieces of them that can be read side by side."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location, patiently, unseen
from ray_eval.spec.job import Corpus, Format

T = TypeVar("T")

PIECE_BYTES = 16 * 2**20

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_COMPRESSIONS |= {".xz": "xz", ".bz2": "bzip2"}
_FORMATS: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
}
_OF_IDS = {".bin", ".npy"}
_UNREAD = {".7z", ".docx", ".lz4", ".pdf", ".tar", ".tgz", ".xls", ".xlsx", ".zip"}


class Suffixes(NamedTuple):
    stem: str
    kind: str
    compression: str | None

    @classmethod
    def of(cls, name: str) -> "Suffixes":
        path = PurePath(name)
        if compression := _COMPRESSIONS.get(path.suffix.lower()):
            path = PurePath(path.stem)
        return cls(path.stem, path.suffix.lower(), compression)

    @property
    def format(self) -> Format | None:
        return _FORMATS.get(self.kind)

    @property
    def is_of_records(self) -> bool:
        return self.kind in _FORMATS

    @property
    def is_of_data(self) -> bool:
        return self.kind in _FORMATS or self.kind in _OF_IDS


@dataclass(frozen=True)
class CorpusFile:
    location: Location
    size: int
    format: Format
    compression: str | None
    document_id: str | None
    """For a whole text file among others, its path in the folder."""
    domain: str | None
    """Where its folder or its name gives one."""
    index: "CorpusFile | None" = None
    """The .idx beside Megatron's .bin."""

    @classmethod
    def at(cls, location: Location, size: int, within: str | None, corpus: Corpus) -> "CorpusFile":
        """`within` is its path in the corpus's folder, if the corpus is more than this file."""
        stem, suffix, compression = Suffixes.of(location.name)
        if suffix in _UNREAD and not corpus.format:
            raise InputError(
                f"{location}: {suffix} files are not read. Give text, JSON, CSV, TSV, Parquet or "
                "Arrow, plain or in gzip, zstd, xz or bzip2. In a folder, choose files by a glob."
            )
        kind = corpus.format or _FORMATS.get(suffix, "tokens" if suffix in _OF_IDS else "text")
        folder = within.partition("/")[0] if within and "/" in within else location.parent.name
        domain = {"folder": folder, "file": stem, None: None}[corpus.domain_from]
        is_whole = kind == "text" and corpus.document_per == "file"
        return cls(location, size, kind, compression, within if is_whole else None, domain)


@dataclass(frozen=True)
class Piece:
    """The lines or row groups of a file that begin in a range of its bytes."""

    file: CorpusFile
    start: int
    stop: int

    @classmethod
    def whole(cls, file: CorpusFile) -> "Piece":
        return cls(file, 0, file.size + 1)


def batches(files: Iterable[CorpusFile], corpus: Corpus) -> Iterator[list[Piece]]:
    """Pieces in order, in groups of about one task's work."""
    batch, size = [], 0
    for file in files:
        step = PIECE_BYTES if _is_divisible(file, corpus) else file.size + 1
        for start in range(0, file.size + 1, step):
            batch.append(Piece(file, start, start + step))
            size += min(step, file.size - start) * (3 if file.compression else 1)
            if size >= PIECE_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def is_utf8(corpus: Corpus) -> bool:
    return codecs.lookup(corpus.encoding).name in ("utf-8", "utf-8-sig")


def _is_divisible(file: CorpusFile, corpus: Corpus) -> bool:
    by_line = file.format == "json" or (file.format == "text" and corpus.document_per == "line")
    is_seekable = file.format in ("parquet", "tokens") or (by_line and is_utf8(corpus))
    return is_seekable and not file.compression


def read_patiently(some: list[Piece], patience: float, read: Callable[[], T]) -> T:
    """Waits out an outage of a bucket. A local file must be here as the driver saw it."""
    file = some[0].file
    if file.location.is_local and file.location.size() != file.size:
        raise InputError(unseen(file.location))
    return patiently(read, 0 if file.location.is_local else patience, file.location)
