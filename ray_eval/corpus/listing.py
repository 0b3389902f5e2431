"""Finds a corpus's files, and divides them into pieces that can be read side by side."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from fsspec.utils import glob_translate

from ray_eval.errors import InputError, suggest
from ray_eval.files import Location
from ray_eval.fingerprints import checksums, digest
from ray_eval.job import Corpus

PIECE_BYTES = 16 * 2**20

Format = Literal["text", "jsonl", "parquet"]
_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
# Scored as plain text, these would give a number that means nothing.
_UNREAD = {".arrow", ".bz2", ".csv", ".feather", ".gz", ".tsv", ".xlsx", ".xz", ".zip", ".zst"}


@dataclass(frozen=True)
class CorpusFile:
    location: Location
    size: int
    format: Format
    document_id: str | None
    """For a text file among others, its path in the folder."""


@dataclass(frozen=True)
class Piece:
    """The lines or row groups of a file that begin in a range of its bytes."""

    file: CorpusFile
    start: int
    stop: int


@dataclass(frozen=True)
class CorpusFiles:
    """A corpus of the job, found."""

    name: str
    location: Location
    given: Corpus
    files: tuple[CorpusFile, ...]
    fingerprint: str
    """Of the files' contents, the fields and the selection."""

    def has_changed(self) -> bool:
        return _fingerprint(self.given, self.files) != self.fingerprint

    def batches(self) -> Iterator[list[Piece]]:
        """Pieces in order, in groups of about one task's work."""
        batch, size = [], 0
        for file in self.files:
            step = PIECE_BYTES if file.format != "text" else file.size + 1
            for start in range(0, file.size + 1, step):
                batch.append(Piece(file, start, start + step))
                size += min(step, file.size - start)
                if size >= PIECE_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch


def find_corpus(corpus: Corpus) -> CorpusFiles:
    location = Location.parse(corpus.source)
    if (size := location.size()) is not None:
        files = [CorpusFile(location, size, _format(location), None)]
    else:
        files = _list(location)
    if not any(file.size for file in files):
        raise InputError(f"{location} is empty. Give a corpus that holds text.")
    if len({file.format == "text" for file in files}) > 1:
        text = next(file.location for file in files if file.format == "text")
        raise InputError(
            f"{location} holds both records and plain text, such as {text.name}. "
            "Choose the files with a glob, such as 'FOLDER/*.jsonl'."
        )
    if files[0].format == "text" and (corpus.domain_field or corpus.id_field):
        raise InputError(
            f"{location} is read as plain text, which has no fields. Remove the id and domain "
            "fields, or give JSON Lines in a file that ends in .jsonl."
        )
    found = tuple(files)
    name = corpus.name or _default_name(location)
    return CorpusFiles(name, location, corpus, found, _fingerprint(corpus, found))


def _list(location: Location) -> list[CorpusFile]:
    folder, pattern = location, "**"
    while not folder.is_folder() and re.search(r"[*?\[]", folder.url):
        folder = Location(folder.url.rpartition("/")[0] or "/")
        pattern = location.url[len(folder.url) :].lstrip("/")
    matches = re.compile(glob_translate(pattern)).match
    files = []
    for name, size in folder.files(recursive="/" in pattern or "**" in pattern).items():
        hidden = name.startswith(".") or "/." in name or name.endswith("_SUCCESS")
        if matches(name) and not hidden:
            kind = _format(folder / name)
            files.append(CorpusFile(folder / name, size, kind, name if kind == "text" else None))
    if not files:
        beside = Location(location.url.rpartition("/")[0] or "/")
        cure = suggest(location.name, beside.files()) if beside.is_folder() else ""
        cure = cure if cure.startswith("Did") else "Check the path."
        raise InputError(f"{location}: no such corpus file. {cure}")
    return files


def _format(file: Location) -> Format:
    suffix = PurePath(file.name).suffix.lower()
    if suffix in _UNREAD:
        raise InputError(
            f"{file}: {suffix} files are not read. Give uncompressed plain text, JSON Lines or "
            "Parquet."
        )
    return _FORMATS.get(suffix, "text")


def _default_name(location: Location) -> str:
    """The last part of the path, or from the last part that is not a pattern."""
    parts = location.url.split("/")
    plain = [index for index, part in enumerate(parts) if "*" not in part]
    return "/".join(parts[plain[-1] :])


def _fingerprint(corpus: Corpus, files: tuple[CorpusFile, ...]) -> str:
    contents = zip(files, checksums(file.location for file in files), strict=True)
    return digest(
        [
            [(file.format, file.document_id, checksum) for file, checksum in contents],
            [corpus.text_field, corpus.id_field or "id", corpus.domain_field],
            corpus.max_documents,
        ]
    )
