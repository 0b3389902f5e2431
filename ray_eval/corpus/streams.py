"""Opens, decompresses and decodes a piece of a file."""

import bz2
import codecs
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from ray_eval.core.errors import is_out_of_memory, summarize
from ray_eval.corpus import hub, limits
from ray_eval.corpus.pieces import CorpusFile, Piece, is_utf8
from ray_eval.spec.job import Corpus

_BLOCK_BYTES = 4 * 2**20
_MAGIC_BYTES = 10
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "xz": ".xz", "bzip2": ".bz2"}
# UTF-32 goes first, since one of its marks begins with one of UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, Any]]
"""Each record with the number of its line or row. A broken one comes as an InputError."""
BLANK_ROW = object()
"""Stands for a row of a table that is no record, but that other readers count."""


@dataclass
class Unreadable(Exception):
    """A fault after which the rest of a file cannot be read."""

    message: str
    line: int | None = None


class Place(NamedTuple):
    """A record's place, for messages. Its line in the whole file is counted only when printed."""

    piece: Piece
    number: int | None

    def __str__(self) -> str:
        file = self.piece.file
        if self.number is None or file.format == "tokens":
            return str(file.location)
        if file.format in ("parquet", "arrow"):
            return f"{file.location}, row {self.number}"
        return f"{file.location}, line {_lines_before(self.piece) + self.number}"


@contextmanager
def opened(file: CorpusFile) -> Iterator[pa.NativeFile]:
    """Opens the file as it is stored. Damage that shows inside the block raises `Unreadable`."""
    with hub.download(file.location).open() as stored:
        try:
            if stored.read(32).startswith(b"version https://git-lfs"):
                raise Unreadable("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
            stored.seek(0)
            yield stored
        except (pa.ArrowException, UnicodeDecodeError, OSError, EOFError, lzma.LZMAError) as error:
            if re.search("AWS Error|google::cloud", str(error)) or is_out_of_memory(error):
                raise  # The file is not at fault, and another try may work.
            raise Unreadable(
                f"it is truncated or damaged ({summarize(error)}). Copy or write it again."
            ) from None


def decompress(stored: pa.NativeFile, compression: str) -> Iterator[bytes]:
    """Returns a file's content in blocks, after checking the start of it."""
    if not re.match(_MAGIC[compression], stored.read_at(_MAGIC_BYTES, 0)):
        raise Unreadable(f"it is not {compression}, as its name says. Rename it, or copy it again.")
    for position, _ in _decompressed_blocks(stored, compression):
        if position > limits.CHECKED_AHEAD_BYTES:
            break
    return (block for _, block in _decompressed_blocks(stored, compression))


@contextmanager
def decoded(piece: Piece, corpus: Corpus, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
    """Opens a piece's whole lines as text in the corpus's encoding, which is never guessed.

    A byte-order mark is dropped. Bytes that are not text come as lone surrogates, so that one
    broken record can be named or skipped.
    """
    with opened(piece.file) as stored:
        if piece.file.compression:
            blocks = decompress(stored, piece.file.compression)
        else:
            start = _line_start(stored, piece.start)
            blocks = _blocks(stored, start, _line_start(stored, piece.stop))
        raw = io.BufferedReader(_BlockReader(blocks))
        _check_first_bytes(raw.peek(_MAGIC_BYTES), corpus)
        encoding = "utf-8-sig" if is_utf8(corpus) and not piece.start else corpus.encoding
        try:
            yield io.TextIOWrapper(raw, encoding, "surrogateescape", newline)
        except UnicodeError:  # UTF-16 has faults that cannot be escaped.
            raise Unreadable(not_text_message(corpus)) from None


def lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Yields the lines, numbered from 1. Only LF, CRLF and CR end a line."""
    number = 0
    while line := text.readline(limits.RECORD_BYTES + 1):
        number += 1
        if len(line) > limits.RECORD_BYTES:
            raise Unreadable(limits.TOO_LONG, number)
        yield number, line


def first_undecoded(text: str, *, allows_nul: bool = False) -> int | None:
    """Returns the index of the first byte that was not text, if there is one.

    A NUL counts, since UTF-16 without a byte-order mark passes for UTF-8 that is full of them.
    """
    try:
        holds_nul = b"\0" in text.encode()  # This is several times as fast as a search.
    except UnicodeEncodeError as error:
        return error.start
    return text.index("\0") if holds_nul and not allows_nul else None


def not_text_message(corpus: Corpus) -> str:
    return (
        f"this is not text in {corpus.encoding.upper()}. Name the file's encoding with "
        "--encoding, such as cp1252 or utf-16, or save it as UTF-8."
    )


def _decompressed_blocks(stored: pa.NativeFile, compression: str) -> Iterator[tuple[int, bytes]]:
    """Yields each block with the number of stored bytes that have been read so far."""
    compressed = _BlockReader(_blocks(stored, 0, stored.size()))
    stream = _decompressor(compressed, compression)
    size = 0
    while block := stream.read(_BLOCK_BYTES):
        size += len(block)
        if limits.is_too_compressed(size, compressed.tell()):
            raise Unreadable(limits.TOO_COMPRESSED)
        yield compressed.tell(), block


def _decompressor(compressed: Any, compression: str) -> Any:
    if compression == "xz":
        return lzma.LZMAFile(compressed)
    if compression == "bzip2":
        return bz2.BZ2File(compressed)
    return pa.CompressedInputStream(pa.PythonFile(compressed, "r"), compression)


def _check_first_bytes(head: bytes, corpus: Corpus) -> None:
    """Refuses what an encoding such as cp1252 would decode to nonsense without an error."""
    for compression, magic in _MAGIC.items():
        if re.match(magic, head):
            suffix = _SUFFIXES[compression]
            raise Unreadable(f"it is compressed with {compression}. End its name with {suffix}.")
    marked = next((name for name, mark in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    named = "utf-8" if is_utf8(corpus) else codecs.lookup(corpus.encoding).name
    if marked and marked != named:
        raise Unreadable(f"its byte-order mark says {marked.upper()}. Give --encoding {marked}.", 1)


def _lines_before(piece: Piece) -> int:
    if not piece.start:
        return 0
    with opened(piece.file) as stored:
        blocks = _blocks(stored, 0, _line_start(stored, piece.start))
        return sum(block.count(b"\n") for block in blocks)


def _line_start(stored: pa.NativeFile, offset: int) -> int:
    """Returns where the first line at or after an offset begins."""
    if not 0 < offset < stored.size():
        return int(min(offset, stored.size()))
    position = offset - 1
    for block in _blocks(stored, position, stored.size(), 2**18):
        line_end = block.find(b"\n")
        if line_end >= 0:
            return position + line_end + 1
        position += len(block)
        if position - offset > limits.RECORD_BYTES:
            break  # The piece in which this line begins is refused.
    return position


def _blocks(
    stored: pa.NativeFile, start: int, stop: int, step: int = _BLOCK_BYTES
) -> Iterator[bytes]:
    for position in range(start, stop, step):
        yield stored.read_at(min(step, stop - position), position)


class _BlockReader(io.RawIOBase):
    """Presents blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()
        self._bytes_before = 0

    def tell(self) -> int:
        return self._bytes_before + self._block.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._block.readinto(buffer)
        if count:
            return count
        self._bytes_before = self.tell()
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
