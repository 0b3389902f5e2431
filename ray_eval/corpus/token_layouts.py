"""Finds where a file keeps its token ids, and their type, from its header or its index."""

import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.corpus import token_headers
from ray_eval.corpus.pieces import CorpusFile
from ray_eval.corpus.pretokenized import TokenCorpus, token_bytes
from ray_eval.corpus.streams import Unreadable
from ray_eval.spec.job import HUB_SCHEME, Corpus
from ray_eval.spec.windows import Ints

BLOCK = 2**20  # numbers
_HEAD_BYTES = 2**16
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LITGPT_HEADER = struct.Struct("<7sQBQ")
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLE_IDS = 4096
_FEWEST_SAMPLE_PAIRS = 32
COPY_AGAIN = "Copy or write it again."


class Array:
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
            self._load(start, min(max(stop - start, BLOCK), self.count - start))
        return self._block[start - self._block_start : stop - self._block_start].astype(np.int64)

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def _load(self, start: int, count: int) -> None:
        width = self.dtype.itemsize
        content = self._stored.read_at(count * width, self._offset + start * width)
        if len(content) < count * width:
            raise Unreadable(f"it was truncated while it was read. {COPY_AGAIN}")
        self._block_start = start
        self._block = np.frombuffer(content, self.dtype)


class MegatronIndex(NamedTuple):
    """Megatron's index, in which a document is one or more sequences."""

    sequence_lengths: Array
    sequence_offsets: Array
    first_sequences: Array


class Layout(NamedTuple):
    ids: Array
    row_length: int | None = None
    megatron: MegatronIndex | None = None
    item_offsets: Array | None = None
    """Where each document starts in the file, and where the last one ends."""
    says_width: bool = True


def read_layout(
    file: CorpusFile, stored: pa.NativeFile, index: pa.NativeFile | None, corpus: Corpus
) -> Layout:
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
        layout = Layout(
            Array(stored, _LLM_C_TYPES[magic, version], token_headers.LLM_C_HEADER_BYTES, count)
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
            f"{fault}: it has {size:,} bytes, and its {source} says {ids.end:,}. {COPY_AGAIN}"
        )
    if corpus.token_dtype and np.dtype(corpus.token_dtype).itemsize != ids.dtype.itemsize:
        raise Unreadable(
            f"its {source} says {ids.dtype.name}, not {corpus.token_dtype}. Remove --token-dtype."
        )
    return layout


def _headerless_layout(file: CorpusFile, stored: pa.NativeFile, corpus: Corpus) -> Layout:
    fault = token_headers.foreign_format(stored, corpus.token_dtype)
    if fault:
        raise Unreadable(fault)
    if has_beside(file, ".loss"):
        raise Unreadable(
            f"datatrove's {file.location.name}.loss says which of its ids are scored, and is not "
            "read. Save rows with labels, or move that file away to score all ids."
        )
    hint = (
        "uint16 for nanoGPT's files, and uint16 or uint32 for OLMo's and datatrove's. Megatron's "
        "need their .idx beside them."
    )
    return Layout(_ids_from(0, stored, corpus, hint), says_width=False)


def has_beside(file: CorpusFile, suffix: str) -> bool:
    """Says whether a file of datatrove's has a companion, on a disk or in a bucket."""
    location = file.location
    if not location.name.endswith(".ds") or location.url.startswith(HUB_SCHEME):
        return False
    return (location.parent / (location.name + suffix)).exists()


def _ids_from(offset: int, stored: pa.NativeFile, corpus: Corpus, hint: str) -> Array:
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
    sample = Array(stored, dtype, offset, min(count, _SAMPLE_IDS)).read(0, _SAMPLE_IDS)
    lower = sample[::2]
    upper = sample[1::2]
    highest_upper_half = 4 if dtype.itemsize == 2 else 0
    if len(upper) >= _FEWEST_SAMPLE_PAIRS and upper.max() <= highest_upper_half < lower.max():
        raise Unreadable(
            f"read as {dtype.name}, every second id is {upper.max()} at most, so they are wider "
            "than that. Fix --token-dtype."
        )
    return Array(stored, dtype, offset, count)


def check_wide_enough(ids: Array, corpus: TokenCorpus) -> None:
    highest = np.flatnonzero(token_bytes(corpus.tokenizer).sizes)[-1]
    if highest > np.iinfo(ids.dtype).max:
        raise Unreadable(
            f"the tokenizer has the id {highest:,}, which {ids.dtype.name} cannot hold. Fix "
            "--token-dtype, or name the tokenizer that wrote it with --tokenizer."
        )


def _numpy_layout(stored: pa.NativeFile, head: io.BytesIO) -> Layout:
    npy: Any = np.lib.format
    try:
        if npy.read_magic(head) == (1, 0):
            shape, is_by_column, dtype = npy.read_array_header_1_0(head)
        else:
            shape, is_by_column, dtype = npy.read_array_header_2_0(head)
    except ValueError:
        raise Unreadable(f"its header is truncated or damaged. {COPY_AGAIN}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_by_column:
        order = ", by column" if is_by_column else ""
        raise Unreadable(
            f"it holds {dtype.name} of the shape {shape}{order}. Save whole numbers: one stream, "
            "or a row for each document, in C order."
        )
    ids = Array(stored, dtype, head.tell(), math.prod(shape))
    has_rows = len(shape) == 2 and shape[1] != 1  # A single column is a stream.
    return Layout(ids, row_length=shape[1] if has_rows else None)


def _litgpt_layout(stored: pa.NativeFile, head: bytes) -> Layout:
    """Reads the header of a packed file, which has Megatron's codes for types."""
    size = _LITGPT_HEADER.size
    _, version, code, count = _LITGPT_HEADER.unpack(head[:size].ljust(size))
    if version != 1 or code not in _MEGATRON_TYPES:
        raise Unreadable(f"it has LitGPT's header, of an unknown version or type. {COPY_AGAIN}")
    return Layout(Array(stored, _MEGATRON_TYPES[code], size, count))


def _litdata_layout(stored: pa.NativeFile, items: int, corpus: Corpus) -> Layout:
    offsets = Array(stored, "<u4", 4, items + 1)
    if stored.size() < offsets.end or stored.size() < offsets.at(items):
        raise Unreadable(f"it is a truncated chunk of litdata. {COPY_AGAIN}")
    first_item = token_headers.read_from(stored, offsets.end)
    fault = token_headers.foreign_item(first_item, offsets.at(1) - offsets.end)
    if fault:
        raise Unreadable(fault)
    if stored.size() > offsets.at(items):
        raise Unreadable(f"it is longer than litdata's header says. {COPY_AGAIN}")
    hint = "litdata's chunks have the type of the arrays that they were given. LitGPT's are int32."
    ids = _ids_from(offsets.end, stored, corpus, hint)
    return Layout(ids, item_offsets=offsets, says_width=False)


def _megatron_layout(stored: pa.NativeFile, index: pa.NativeFile) -> Layout:
    header_size = _MEGATRON_HEADER.size
    header = index.read_at(min(header_size, index.size()), 0).ljust(header_size, b"\xff")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
        raise Unreadable("its .idx is not Megatron's index of whole numbers, in the mmap format.")
    lengths = Array(index, "<i4", header_size, sequences)
    offsets = Array(index, "<i8", lengths.end, sequences)
    firsts = Array(index, "<i8", offsets.end, documents)
    # A multimodal index ends with one more byte for each sequence.
    is_complete = documents and index.size() in (firsts.end, firsts.end + sequences)
    if not (is_complete and firsts.at(documents - 1) == sequences and firsts.at(0) == 0):
        raise Unreadable(f"its .idx is truncated or damaged. {COPY_AGAIN}")

    dtype = np.dtype(_MEGATRON_TYPES[code])
    count = 0
    if sequences:
        count = offsets.at(sequences - 1) // dtype.itemsize + lengths.at(sequences - 1)
    return Layout(Array(stored, dtype, 0, count), megatron=MegatronIndex(lengths, offsets, firsts))
