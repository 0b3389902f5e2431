"""Reads files of token ids in blocks: Megatron's, llm.c's, LitGPT's, numpy's, and bare ones."""

import io
import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.corpus import limits, streams, token_headers
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.pretokenized import TokenCorpus, token_bytes, unknown_id_message
from ray_eval.corpus.separators import find_separators
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import HUB_SCHEME, Corpus
from ray_eval.spec.windows import Ints

_BLOCK = 2**20  # numbers
_HEAD_BYTES = 2**16
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LITGPT_HEADER = struct.Struct("<7sQBQ")
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLE_IDS = 4096
_SEPARATOR_SAMPLE_IDS = 2**18
_FEWEST_SAMPLE_PAIRS = 32
_COPY_AGAIN = "Copy or write it again."


class _Array:
    """An array in a file. It keeps the last block that it read, since a bucket is slow to ask."""

    def __init__(self, stored: pa.NativeFile, dtype: Any, offset: int, count: int) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.count = count
        self.end = offset + count * self.dtype.itemsize
        self._stored = stored
        self._offset = offset
        self._block_start = 0
        self._block = np.zeros(0, self.dtype)

    def read(self, start: int, stop: int) -> Ints:
        stop = min(stop, self.count)
        if not self._block_start <= start <= stop <= self._block_start + len(self._block):
            self._load(start, min(max(stop - start, _BLOCK), self.count - start))
        return self._block[start - self._block_start : stop - self._block_start].astype(np.int64)

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def _load(self, start: int, count: int) -> None:
        width = self.dtype.itemsize
        content = self._stored.read_at(count * width, self._offset + start * width)
        if len(content) < count * width:
            raise Unreadable(f"it was truncated while it was read. {_COPY_AGAIN}")
        self._block_start = start
        self._block = np.frombuffer(content, self.dtype)


class _MegatronIndex(NamedTuple):
    """Megatron's index, in which a document is one or more sequences."""

    sequence_lengths: _Array
    sequence_offsets: _Array
    first_sequences: _Array


class _Layout(NamedTuple):
    ids: _Array
    row_length: int | None = None
    megatron: _MegatronIndex | None = None
    item_offsets: _Array | None = None
    """Where each document starts in the file, and where the last one ends."""
    says_width: bool = True


def read_tokens(piece: Piece, corpus: Corpus) -> Records:
    """Yields each document's ids. Until the tokenizer is known, it only checks the layout."""
    with ExitStack() as stack:
        stored = stack.enter_context(streams.opened(piece.file))
        index = stack.enter_context(streams.opened(piece.file.index)) if piece.file.index else None
        layout = _read_layout(piece.file, stored, index, corpus)
        if not isinstance(corpus, TokenCorpus):
            return
        if not layout.says_width:
            _check_wide_enough(layout.ids, corpus)
        for start, end in _document_spans(layout, piece, corpus):
            _check_length(start, end)
            ids = layout.ids.read(start, end)
            fault = unknown_id_message(ids, corpus, start)
            if fault:
                raise Unreadable(fault)
            yield 0, ids


def _read_layout(
    file: CorpusFile, stored: pa.NativeFile, index: pa.NativeFile | None, corpus: Corpus
) -> _Layout:
    if file.compression:
        raise Unreadable("a file of ids cannot be compressed. Unpack it.")
    size = stored.size()
    head = stored.read_at(min(_HEAD_BYTES, size), 0)
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12))
    if index:
        layout = _megatron_layout(stored, index)
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _numpy_layout(stored, io.BytesIO(head))
    elif (magic, version) in _LLM_C_TYPES:
        layout = _Layout(
            _Array(stored, _LLM_C_TYPES[magic, version], token_headers.LLM_C_HEADER_BYTES, count)
        )
    elif any(magic == known for known, _ in _LLM_C_TYPES):
        raise Unreadable(f"it has llm.c's header, of the unknown version {version}.")
    elif head.startswith(b"LITPKDS"):
        layout = _litgpt_layout(stored, head)
    elif token_headers.is_litdata(head, size):
        return _litdata_layout(stored, int.from_bytes(head[:4], "little"), corpus)
    else:
        return _headerless_layout(file, stored, corpus)

    ids = layout.ids
    source = "index" if index else "header"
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


def _headerless_layout(file: CorpusFile, stored: pa.NativeFile, corpus: Corpus) -> _Layout:
    fault = token_headers.foreign_format(stored, corpus.token_dtype)
    if fault:
        raise Unreadable(fault)
    if _has_beside(file, ".loss"):
        raise Unreadable(
            f"datatrove's {file.location.name}.loss says which of its ids are scored, and is not "
            "read. Save rows with labels, or move that file away to score all ids."
        )
    hint = (
        "uint16 for nanoGPT's files, and uint16 or uint32 for OLMo's and datatrove's. Megatron's "
        "need their .idx beside them."
    )
    return _Layout(_ids_from(0, stored, corpus, hint), says_width=False)


def _has_beside(file: CorpusFile, suffix: str) -> bool:
    """Says whether a file of datatrove's has a companion, on a disk or in a bucket."""
    location = file.location
    if not location.name.endswith(".ds") or location.url.startswith(HUB_SCHEME):
        return False
    return (location.parent / (location.name + suffix)).exists()


def _ids_from(offset: int, stored: pa.NativeFile, corpus: Corpus, hint: str) -> _Array:
    """Returns the rest of a file as ids of the job's `token_dtype`."""
    if not corpus.token_dtype:
        raise Unreadable(
            f"it does not say how wide its ids are. Give token_dtype (--token-dtype): {hint}"
        )
    dtype = np.dtype(corpus.token_dtype).newbyteorder("<")
    count, odd_bytes = divmod(stored.size() - offset, dtype.itemsize)
    if odd_bytes:
        raise Unreadable(
            f"its {stored.size():,} bytes are not a multiple of {dtype.name}. It is truncated, or "
            "--token-dtype is wrong."
        )
    # Read at half their width, ids alternate with their upper halves, which are nearly zero.
    sample = _Array(stored, dtype, offset, min(count, _SAMPLE_IDS)).read(0, _SAMPLE_IDS)
    lower = sample[::2]
    upper = sample[1::2]
    highest_upper_half = 4 if dtype.itemsize == 2 else 0
    if len(upper) >= _FEWEST_SAMPLE_PAIRS and upper.max() <= highest_upper_half < lower.max():
        raise Unreadable(
            f"read as {dtype.name}, every second id is {upper.max()} at most, so they are wider "
            "than that. Fix --token-dtype."
        )
    return _Array(stored, dtype, offset, count)


def _check_wide_enough(ids: _Array, corpus: TokenCorpus) -> None:
    highest = np.flatnonzero(token_bytes(corpus.tokenizer).sizes)[-1]
    if highest > np.iinfo(ids.dtype).max:
        raise Unreadable(
            f"the tokenizer has the id {highest:,}, which {ids.dtype.name} cannot hold. Fix "
            "--token-dtype, or name the tokenizer that wrote it with --tokenizer."
        )


def _numpy_layout(stored: pa.NativeFile, head: io.BytesIO) -> _Layout:
    npy: Any = np.lib.format
    try:
        if npy.read_magic(head) == (1, 0):
            shape, is_by_column, dtype = npy.read_array_header_1_0(head)
        else:
            shape, is_by_column, dtype = npy.read_array_header_2_0(head)
    except ValueError:
        raise Unreadable(f"its header is truncated or damaged. {_COPY_AGAIN}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_by_column:
        order = ", by column" if is_by_column else ""
        raise Unreadable(
            f"it holds {dtype.name} of the shape {shape}{order}. Save whole numbers: one stream, "
            "or a row for each document, in C order."
        )
    ids = _Array(stored, dtype, head.tell(), math.prod(shape))
    return _Layout(ids, row_length=shape[1] if len(shape) == 2 else None)


def _litgpt_layout(stored: pa.NativeFile, head: bytes) -> _Layout:
    """Reads the header of a packed file, which has Megatron's codes for types."""
    size = _LITGPT_HEADER.size
    _, version, code, count = _LITGPT_HEADER.unpack(head[:size].ljust(size))
    if version != 1 or code not in _MEGATRON_TYPES:
        raise Unreadable(f"it has LitGPT's header, of an unknown version or type. {_COPY_AGAIN}")
    return _Layout(_Array(stored, _MEGATRON_TYPES[code], size, count))


def _litdata_layout(stored: pa.NativeFile, items: int, corpus: Corpus) -> _Layout:
    offsets = _Array(stored, "<u4", 4, items + 1)
    if stored.size() < offsets.end or stored.size() < offsets.at(items):
        raise Unreadable(f"it is a truncated chunk of litdata. {_COPY_AGAIN}")
    first_item = token_headers.read_from(stored, offsets.end)
    fault = token_headers.foreign_item(first_item, offsets.at(1) - offsets.end)
    if fault:
        raise Unreadable(fault)
    if stored.size() > offsets.at(items):
        raise Unreadable(f"it is longer than litdata's header says. {_COPY_AGAIN}")
    hint = "litdata's chunks have the type of the arrays that they were given. LitGPT's are int32."
    ids = _ids_from(offsets.end, stored, corpus, hint)
    return _Layout(ids, item_offsets=offsets, says_width=False)


def _megatron_layout(stored: pa.NativeFile, index: pa.NativeFile) -> _Layout:
    header_size = _MEGATRON_HEADER.size
    header = index.read_at(min(header_size, index.size()), 0).ljust(header_size, b"\xff")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
        raise Unreadable("its .idx is not Megatron's index of whole numbers, in the mmap format.")
    lengths = _Array(index, "<i4", header_size, sequences)
    offsets = _Array(index, "<i8", lengths.end, sequences)
    firsts = _Array(index, "<i8", offsets.end, documents)
    # A multimodal index ends with one more byte for each sequence.
    is_complete = documents and index.size() in (firsts.end, firsts.end + sequences)
    if not (is_complete and firsts.at(documents - 1) == sequences and firsts.at(0) == 0):
        raise Unreadable(f"its .idx is truncated or damaged. {_COPY_AGAIN}")

    dtype = np.dtype(_MEGATRON_TYPES[code])
    count = 0
    if sequences:
        count = offsets.at(sequences - 1) // dtype.itemsize + lengths.at(sequences - 1)
    return _Layout(
        _Array(stored, dtype, 0, count), megatron=_MegatronIndex(lengths, offsets, firsts)
    )


def _document_spans(
    layout: _Layout, piece: Piece, corpus: TokenCorpus
) -> Iterator[tuple[int, int]]:
    """Yields where each document of a piece starts and ends among the ids."""
    ids = layout.ids
    if layout.megatron:
        for document in _share_of(piece, layout.megatron.first_sequences.count - 1):
            yield _indexed_span(layout.megatron, document, ids)
    elif layout.row_length:
        for row in _share_of(piece, ids.count // layout.row_length):
            yield row * layout.row_length, (row + 1) * layout.row_length
    elif layout.item_offsets:
        for item in _share_of(piece, layout.item_offsets.count - 1):
            yield _item_span(layout.item_offsets, item, ids)
    elif ids.count:
        separators = _separators_of(ids, piece.file, corpus)
        share = _share_of(piece, ids.count)
        keeps_opening = corpus.reading.is_one_document
        yield from itertools.pairwise(_document_bounds(ids, share, separators, keeps_opening))


def _separators_of(ids: _Array, file: CorpusFile, corpus: TokenCorpus) -> list[int]:
    """Returns a stream's separators. Every piece looks at the same ids, and so finds the same."""
    last = ids.at(ids.count - 1)
    separators = find_separators(ids.read(0, _SEPARATOR_SAMPLE_IDS), last, corpus)
    needs_index = last not in separators and not corpus.reading.is_one_document
    if needs_index and _has_beside(file, ".index"):
        raise Unreadable(
            f"only datatrove's {file.location.name}.index says where its documents end, and that "
            "is not read. Write it with a special token as eos_token."
        )
    return separators


def _share_of(piece: Piece, count: int) -> range:
    """Returns which of a file's `count` items belong to a piece, in proportion to its bytes."""
    whole = piece.file.size + 1

    def items_before(offset: int) -> int:
        return (count * min(offset, whole) + whole - 1) // whole

    return range(items_before(piece.start), items_before(piece.stop))


def _indexed_span(index: _MegatronIndex, document: int, ids: _Array) -> tuple[int, int]:
    sequences = index.sequence_offsets.count

    def start_of(sequence: int) -> int:
        if sequence == sequences:
            return ids.count
        return index.sequence_offsets.at(sequence) // ids.dtype.itemsize

    first, after = index.first_sequences.read(document, document + 2).tolist()
    if 0 <= first <= after <= sequences:
        start = start_of(first)
        end = start_of(after)
        length = index.sequence_lengths.read(first, after).sum()
        if 0 <= start <= end <= ids.count and end - start == length:
            return start, end
    raise Unreadable(f"its .idx is damaged at document {document:,}. {_COPY_AGAIN}")


def _item_span(offsets: _Array, item: int, ids: _Array) -> tuple[int, int]:
    bounds, odd_bytes = np.divmod(offsets.read(item, item + 2) - offsets.end, ids.dtype.itemsize)
    start, end = bounds.tolist()
    if odd_bytes.any() or not 0 <= start <= end <= ids.count:
        raise Unreadable(
            f"its item {item:,} is no array of {ids.dtype.name}. It is damaged, or --token-dtype "
            "is wrong."
        )
    return start, end


def _document_bounds(
    ids: _Array, share: range, separators: list[int], keeps_opening: bool
) -> Iterator[int]:
    """Yields the starts of the documents that begin in a range, and then the end of the last.

    A document begins after a run of separators. `keeps_opening` gives the first document the run
    that opens the file.
    """
    first_text = next((n for n in range(ids.count) if ids.at(n) not in separators), ids.count)
    last_start = None
    if 0 in share:
        last_start = 0 if keeps_opening else first_text
        yield last_start
    for position in range(max(share.start, first_text + 1), ids.count, _BLOCK):
        if last_start is not None:
            _check_length(last_start, position)
        elif position >= share.stop:
            return
        is_separator = np.isin(ids.read(position - 1, position + _BLOCK), separators)
        starts = np.flatnonzero(is_separator[:-1] & ~is_separator[1:]) + position
        for start in starts.tolist():
            yield start
            if start >= share.stop:
                return
            last_start = start
    yield ids.count


def _check_length(start: int, end: int) -> None:
    if end - start > limits.RECORD_IDS:
        raise Unreadable(
            f"the document from token {start:,} on has over {limits.RECORD_IDS:,} ids. End each "
            "with the tokenizer's end-of-text id, or divide the file."
        )
