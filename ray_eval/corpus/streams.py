"""A piece's bytes, unpacked, and its text, decoded."""

import bz2
import codecs
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ray_eval.core.errors import is_out_of_memory, summarize
from ray_eval.corpus import hub, limits
from ray_eval.corpus.pieces import CorpusFile, Piece, is_utf8
from ray_eval.spec.job import Corpus

_BLOCK = 4 * 2**20
_MAGIC = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"}
_MAGIC |= {"xz": rb"\xfd7zXZ\x00", "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"}
_MAGIC_BYTES = 10
_SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "xz": ".xz", "bzip2": ".bz2"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass
class Unreadable(Exception):
    """A fault after which a file cannot be read on."""

    message: str
    line: int | None = None


Records = Iterator[tuple[int, Any]]
"""Each record with the number of its line or row. A broken one comes as an InputError."""


@contextmanager
def opened(file: CorpusFile) -> Iterator[pa.NativeFile]:
    """The file as it is stored. Damage that shows inside the block becomes `Unreadable`."""
    with hub.fetched(file.location).open() as stored:
        try:
            if stored.read(32).startswith(b"version https://git-lfs"):
                raise Unreadable("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
            stored.seek(0)
            yield stored
        except (pa.ArrowException, UnicodeDecodeError, OSError, EOFError, lzma.LZMAError) as error:
            if re.search("AWS Error|google::cloud", str(error)) or is_out_of_memory(error):
                raise  # which may pass, and says nothing against the file
            raise Unreadable(
                f"it is truncated or damaged ({summarize(error)}). Copy or write it again."
            ) from None


def unpacked(stored: pa.NativeFile, compression: str) -> Iterator[bytes]:
    def blocks() -> Iterator[tuple[int, bytes]]:
        packed, size = _Blocks(_range(stored, 0, stored.size())), 0
        stream = _unpacking(packed, compression)
        while block := stream.read(_BLOCK):
            if limits.is_too_packed(size := size + len(block), packed.tell()):
                raise Unreadable(limits.TOO_PACKED)
            yield packed.tell(), block

    if not re.match(_MAGIC[compression], stored.read_at(_MAGIC_BYTES, 0)):
        raise Unreadable(f"it is not {compression}, as its name says. Rename it, or copy it again.")
    any(position > limits.SCOUTED for position, _ in blocks())
    return (block for _, block in blocks())


@contextmanager
def decoded(piece: Piece, corpus: Corpus, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
    """Whole lines, without a byte-order mark. Bytes that are not text come as lone surrogates."""
    with opened(piece.file) as stored:
        if piece.file.compression:
            blocks = unpacked(stored, piece.file.compression)
        else:
            blocks = _range(stored, *(_line_start(stored, at) for at in (piece.start, piece.stop)))
        raw = io.BufferedReader(_Blocks(blocks))
        _check_head(raw.peek(_MAGIC_BYTES), corpus)
        encoding = "utf-8-sig" if is_utf8(corpus) and not piece.start else corpus.encoding
        try:
            yield io.TextIOWrapper(raw, encoding, "surrogateescape", newline)
        except UnicodeError:  # UTF-16 has faults that cannot be escaped
            raise Unreadable(not_text(corpus)) from None


def lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Only LF, CRLF and CR end a line."""
    for number, line in enumerate(iter(lambda: text.readline(limits.RECORD_BYTES + 1), ""), 1):
        if len(line) > limits.RECORD_BYTES:
            raise Unreadable(limits.TOO_LONG, number)
        yield number, line


def is_blank(line: str) -> bool:
    return not line.strip(" \t\r\n")


def first_undecoded(text: str, *, allows_nul: bool = False) -> int | None:
    """UTF-16 without a mark would pass for UTF-8 that is full of NULs."""
    try:
        holds_nul = b"\0" in text.encode()  # several times as fast as a search
    except UnicodeEncodeError as error:
        return error.start
    return text.index("\0") if holds_nul and not allows_nul else None


def not_text(corpus: Corpus) -> str:
    return (
        f"this is not text in {corpus.encoding.upper()}. Name the file's encoding with "
        "--encoding, such as cp1252 or utf-16, or save it as UTF-8."
    )


def lines_before(piece: Piece) -> int:
    with opened(piece.file) as stored:
        blocks = _range(stored, 0, _line_start(stored, piece.start))
        return sum(block.count(b"\n") for block in blocks)


def _unpacking(packed: Any, compression: str) -> Any:
    if compression in ("xz", "bzip2"):
        return (lzma.open if compression == "xz" else bz2.open)(packed)
    return pa.CompressedInputStream(pa.PythonFile(packed, "r"), compression)


def _check_head(head: bytes, corpus: Corpus) -> None:
    for compression, magic in _MAGIC.items():
        if re.match(magic, head):
            suffix = _SUFFIXES[compression]
            raise Unreadable(f"it is compressed with {compression}. End its name with {suffix}.")
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    named = "utf-8" if is_utf8(corpus) else codecs.lookup(corpus.encoding).name
    if marked and marked != named:
        raise Unreadable(f"its byte-order mark says {marked.upper()}. Give --encoding {marked}.", 1)


def _line_start(stored: pa.NativeFile, offset: int) -> int:
    """Of the first line that begins at or after an offset."""
    if not 0 < offset < stored.size():
        return min(offset, stored.size())
    at = offset - 1
    for block in _range(stored, at, stored.size(), 2**18):
        if (found := block.find(b"\n")) >= 0:
            return at + found + 1
        at += len(block)
        if at - offset > limits.RECORD_BYTES:
            break  # the piece in which this line begins is refused
    return at


def _range(stored: pa.NativeFile, start: int, stop: int, step: int = _BLOCK) -> Iterator[bytes]:
    return (stored.read_at(min(step, stop - at), at) for at in range(start, stop, step))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._before = blocks, io.BytesIO(), 0

    def tell(self) -> int:
        return self._before + self._block.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._before = self.tell()
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
