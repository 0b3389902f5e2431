"""Files of token ids: Megatron's, llm.c's, numpy's, and bare ones. Each is read in blocks."""

import io
import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.corpus import limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.pretokenized import TokenCorpus, unknown_id
from ray_eval.corpus.spelling import spelling_of
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Ints

_BLOCK = 2**20  # numbers
_HEAD_BYTES = 2**16
_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLE, _LEAST_SAMPLE = 4096, 32
_COPY_AGAIN = "Copy or write it again."

Spans = Iterator[tuple[int, int]]
"""Where each document starts and ends among the ids."""


class _Numbers:
    """An array in a file. It keeps the last block, since a bucket is slow to ask."""

    def __init__(self, stored: pa.NativeFile, dtype: Any, offset: int, count: int) -> None:
        self.dtype, self.count = np.dtype(dtype), count
        self.end = offset + count * self.dtype.itemsize
        self._stored, self._offset = stored, offset
        self._at, self._block = 0, np.zeros(0, self.dtype)

    def read(self, start: int, stop: int) -> Ints:
        stop = min(stop, self.count)
        if not self._at <= start <= stop <= self._at + len(self._block):
            size, width = min(max(stop - start, _BLOCK), self.count - start), self.dtype.itemsize
            content = self._stored.read_at(size * width, self._offset + start * width)
            if len(content) < size * width:
                raise Unreadable(f"it was truncated while it was read. {_COPY_AGAIN}")
            self._at, self._block = start, np.frombuffer(content, self.dtype)
        return self._block[start - self._at : stop - self._at].astype(np.int64)

    def at(self, place: int) -> int:
        return int(self.read(place, place + 1)[0])


class _Index(NamedTuple):
    """Megatron's. A document is one or more sequences."""

    lengths: _Numbers
    offsets: _Numbers
    firsts: _Numbers


class _Layout(NamedTuple):
    ids: _Numbers
    row_length: int | None = None
    documents: _Index | None = None
    is_bare: bool = False


def read(piece: Piece, corpus: Corpus) -> Records:
    """Before the tokenizer is known, it checks the layout and gives nothing."""
    with ExitStack() as held:
        stored = held.enter_context(streams.opened(piece.file))
        index = piece.file.index and held.enter_context(streams.opened(piece.file.index))
        layout = _layout(piece.file, stored, index, corpus)
        if not isinstance(corpus, TokenCorpus):
            return
        if layout.is_bare:
            _check_wide_enough(layout.ids, corpus)
        for start, end in _spans(layout, piece, corpus):
            _check_length(start, end)
            if fault := unknown_id(ids := layout.ids.read(start, end), corpus, start):
                raise Unreadable(fault)
            yield 0, ids


def _layout(
    file: CorpusFile, stored: pa.NativeFile, index: pa.NativeFile | None, corpus: Corpus
) -> _Layout:
    head, size = stored.read_at(min(_HEAD_BYTES, stored.size()), 0), stored.size()
    words = tuple(np.frombuffer(head[:12].ljust(12), "<i4").tolist())
    if file.compression:
        raise Unreadable("a file of ids cannot be compressed. Unpack it.")
    if index:
        layout = _megatron(stored, index)
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _numpy(stored, io.BytesIO(head))
    elif words[0] in {magic for magic, _ in _LLM_C}:
        if words[:2] not in _LLM_C:
            raise Unreadable(f"it has llm.c's header, of the unknown version {words[1]}.")
        layout = _Layout(_Numbers(stored, _LLM_C[words[:2]], _LLM_C_HEADER, words[2]))
    else:
        return _bare(stored, corpus)
    ids, source = layout.ids, "index" if index else "header"
    if ids.end != size:
        fault = "it is truncated" if size < ids.end else "it is too long"
        raise Unreadable(
            f"{fault}: it has {size:,} bytes, and its {source} says {ids.end:,}. {_COPY_AGAIN}"
        )
    if corpus.token_dtype and np.dtype(corpus.token_dtype).itemsize != ids.dtype.itemsize:
        raise Unreadable(
            f"its {source} says {ids.dtype.name}, not {corpus.token_dtype}. Remove --token-dtype."
        )
    return layout


def _bare(stored: pa.NativeFile, corpus: Corpus) -> _Layout:
    if not corpus.token_dtype:
        raise Unreadable(
            "it does not say how wide its ids are. Give token_dtype (--token-dtype): uint16 for "
            "nanoGPT's files, and uint16 or uint32 for OLMo's. Megatron's need their .idx beside "
            "them."
        )
    dtype = np.dtype(corpus.token_dtype).newbyteorder("<")
    count, odd_bytes = divmod(stored.size(), dtype.itemsize)
    if odd_bytes:
        raise Unreadable(
            f"its {stored.size():,} bytes are not a multiple of {dtype.name}. It is truncated, or "
            "--token-dtype is wrong."
        )
    # Read at half their width, ids alternate with their upper halves, which are all but zero.
    sample = _Numbers(stored, dtype, 0, min(count, _SAMPLE)).read(0, _SAMPLE)
    lower, upper, highest = sample[::2], sample[1::2], 4 * (dtype.itemsize == 2)
    if len(upper) >= _LEAST_SAMPLE and upper.max() <= highest < lower.max():
        raise Unreadable(
            f"read as {dtype.name}, every second id is {upper.max()} at most, so they are wider "
            "than that. Fix --token-dtype."
        )
    return _Layout(_Numbers(stored, dtype, 0, count), is_bare=True)


def _check_wide_enough(ids: _Numbers, corpus: TokenCorpus) -> None:
    highest = np.flatnonzero(spelling_of(corpus.tokenizer).sizes)[-1]
    if highest > np.iinfo(ids.dtype).max:
        raise Unreadable(
            f"the tokenizer has the id {highest:,}, which {ids.dtype.name} cannot hold. Fix "
            "--token-dtype, or name the tokenizer that wrote it with --tokenizer."
        )


def _numpy(stored: pa.NativeFile, head: io.BytesIO) -> _Layout:
    npy: Any = np.lib.format
    try:
        is_old = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(head)
    except ValueError:
        raise Unreadable(f"its header is truncated or damaged. {_COPY_AGAIN}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise Unreadable(
            f"it holds {dtype.name} of the shape {shape}{', by column' * by_column}. Save whole "
            "numbers: one stream, or a row for each document, in C order."
        )
    ids = _Numbers(stored, dtype, head.tell(), math.prod(shape))
    return _Layout(ids, shape[1] if len(shape) == 2 else None)


def _megatron(stored: pa.NativeFile, index: pa.NativeFile) -> _Layout:
    head = index.read_at(min(_MEGATRON.size, index.size()), 0).ljust(_MEGATRON.size, b"\xff")
    magic, version, code, sequences, documents = _MEGATRON.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise Unreadable("its .idx is not Megatron's index of whole numbers, in the mmap format.")
    lengths = _Numbers(index, "<i4", _MEGATRON.size, sequences)
    offsets = _Numbers(index, "<i8", lengths.end, sequences)
    firsts = _Numbers(index, "<i8", offsets.end, documents)
    is_whole = documents and index.size() in (firsts.end, firsts.end + sequences)  # with modes
    if not (is_whole and firsts.at(documents - 1) == sequences and firsts.at(0) == 0):
        raise Unreadable(f"its .idx is truncated or damaged. {_COPY_AGAIN}")
    dtype, last = np.dtype(_MEGATRON_TYPES[code]), sequences - 1
    count = offsets.at(last) // dtype.itemsize + lengths.at(last) if sequences else 0
    return _Layout(_Numbers(stored, dtype, 0, count), documents=_Index(lengths, offsets, firsts))


def _spans(layout: _Layout, piece: Piece, corpus: TokenCorpus) -> Spans:
    """Of the documents that belong to a piece."""

    def share_of(count: int) -> range:
        whole = piece.file.size + 1
        return range(*(-(-count * min(at, whole) // whole) for at in (piece.start, piece.stop)))

    if index := layout.documents:
        return (_indexed(index, n, layout.ids) for n in share_of(index.firsts.count - 1))
    if length := layout.row_length:
        return ((n * length, (n + 1) * length) for n in share_of(layout.ids.count // length))
    return itertools.pairwise(_bounds(layout.ids, share_of(layout.ids.count), corpus.separators))


def _indexed(index: _Index, document: int, ids: _Numbers) -> tuple[int, int]:
    first, after = sequences = index.firsts.read(document, document + 2).tolist()
    if 0 <= first <= after <= index.offsets.count:
        start, end = (
            index.offsets.at(n) // ids.dtype.itemsize if n < index.offsets.count else ids.count
            for n in sequences
        )
        if 0 <= start <= end <= ids.count and end - start == index.lengths.read(first, after).sum():
            return start, end
    raise Unreadable(f"its .idx is damaged at document {document:,}. {_COPY_AGAIN}")


def _bounds(ids: _Numbers, own: range, separators: list[int]) -> Iterator[int]:
    """The starts of the documents that begin in a range, and the end of the last.

    A document begins after a run of separators, unless that run opens the file.
    """
    last = 0 if 0 in own else None
    yield from [0] * (0 in own)
    opening = next((n for n in range(ids.count) if ids.at(n) not in separators), ids.count)
    for at in range(max(own.start, opening + 1), ids.count, _BLOCK):
        if last is None and at >= own.stop:
            return
        _check_length(at if last is None else last, at)
        is_separator = np.isin(ids.read(at - 1, at + _BLOCK), separators)
        for last in (np.flatnonzero(is_separator[:-1] & ~is_separator[1:]) + at).tolist():
            yield last
            if last >= own.stop:
                return
    yield ids.count


def _check_length(start: int, end: int) -> None:
    if end - start > limits.RECORD_IDS:
        raise Unreadable(
            f"the document from token {start:,} on has over {limits.RECORD_IDS:,} ids. End each "
            "with the tokenizer's end-of-text id, or divide the file."
        )
