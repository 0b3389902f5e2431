"""A corpus's files, and the pieces of them that can be read in parallel."""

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

_TYPICAL_COMPRESSION_RATIO = 3
_COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".xz": "xz",
    ".bz2": "bzip2",
}
_RECORD_FORMATS: dict[str, Format] = {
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
_TOKEN_EXTENSIONS = {".bin", ".npy", ".ds", ".mds"}
_UNSUPPORTED = {".7z", ".docx", ".lz4", ".pdf", ".tar", ".tgz", ".xls", ".xlsx", ".zip"}


class FileName(NamedTuple):
    """A name such as `val.jsonl.zst`, taken apart."""

    stem: str
    extension: str
    compression: str | None

    @classmethod
    def parse(cls, name: str) -> "FileName":
        path = PurePath(name)
        compression = _COMPRESSIONS.get(path.suffix.lower())
        if compression:
            path = PurePath(path.stem)
        return cls(path.stem, path.suffix.lower(), compression)

    @property
    def format(self) -> Format:
        if self.extension in _TOKEN_EXTENSIONS:
            return "tokens"
        return _RECORD_FORMATS.get(self.extension, "text")

    @property
    def holds_records(self) -> bool:
        return self.extension in _RECORD_FORMATS


@dataclass(frozen=True)
class CorpusFile:
    location: Location
    size: int
    format: Format
    compression: str | None
    document_id: str | None
    """If the file is one document of a folder, its path in that folder."""
    domain: str | None
    """The domain that `domain_from` gives it."""
    index: "CorpusFile | None" = None
    """The .idx beside Megatron's .bin."""
    number: int = 0
    """Its place among the corpus's files."""
    checksum: str = ""

    @classmethod
    def at(cls, location: Location, size: int, path: str | None, corpus: Corpus) -> "CorpusFile":
        """Describes a file. `path` is relative to the corpus's folder, and None for a lone file."""
        name = FileName.parse(location.name)
        if name.extension in _UNSUPPORTED and not corpus.format:
            raise InputError(
                f"{location}: {name.extension} files are not read. Give text, JSON, CSV, TSV, "
                "Parquet or Arrow, plain or in gzip, zstd, xz or bzip2. In a folder, choose files "
                "by a glob."
            )
        file_format = corpus.format or name.format
        is_one_document = file_format == "text" and corpus.document_per == "file"
        document_id = path if is_one_document else None

        domain = None
        if corpus.domain_from == "file":
            domain = name.stem
        elif corpus.domain_from == "folder":
            domain = path.partition("/")[0] if path and "/" in path else location.parent.name
        return cls(location, size, file_format, name.compression, document_id, domain)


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
    """Yields the pieces in order, in groups of about one task's work."""
    batch = []
    size = 0
    for file in files:
        step = PIECE_BYTES if _is_divisible(file, corpus) else file.size + 1
        expansion = _TYPICAL_COMPRESSION_RATIO if file.compression else 1
        for start in range(0, file.size + 1, step):
            batch.append(Piece(file, start, start + step))
            size += min(step, file.size - start) * expansion
            if size >= PIECE_BYTES:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def is_utf8(corpus: Corpus) -> bool:
    return codecs.lookup(corpus.encoding).name in ("utf-8", "utf-8-sig")


def read_patiently(pieces: list[Piece], patience: float, read: Callable[[], T]) -> T:
    """Calls `read`, and waits out an outage of a bucket. A local file must be as it was listed."""
    file = pieces[0].file
    if file.location.is_local and file.location.size() != file.size:
        raise InputError(unseen(file.location))
    return patiently(read, 0 if file.location.is_local else patience, file.location)


def _is_divisible(file: CorpusFile, corpus: Corpus) -> bool:
    if file.compression:
        return False
    if file.format in ("parquet", "tokens"):
        return True
    is_by_line = file.format == "json" or (file.format == "text" and corpus.document_per == "line")
    return is_by_line and is_utf8(corpus)
