"""Recognises the files that begin with something other than token ids."""

import re

import numpy as np
import pyarrow as pa

_SAVE_AGAIN = "Save its ids with numpy.save."
_COMPRESSED_CHUNK = "it is a compressed chunk of litdata. Write it without compression."
_SIGNATURES = {
    rb"MMIDIDX\0\0|TNTIDX\0\0": "it is Megatron's index. Give its .bin.",
    rb"PK\x03\x04": f"it is a zip archive, as torch.save and numpy.savez write. {_SAVE_AGAIN}",
    rb"\x80\x02\x8a\x0a|\x80[\x04\x05]\x95.{4}\0{4}": f"it is a pickle. {_SAVE_AGAIN}",
    rb'.{4}\0{4}\{"': f"it is in the safetensors format. {_SAVE_AGAIN}",
    rb"\x89HDF": f"it is in the HDF5 format. {_SAVE_AGAIN}",
    rb"PAR1\x15": "it is Parquet. Give --format parquet.",
    rb"ARROW1|\xff{4}.{2}\0\0": "it is Arrow. Give --format arrow.",
    rb"LDFZ01": _COMPRESSED_CHUNK,
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "it is compressed. Unpack it.",
}
_ZSTD = b"\x28\xb5\x2f\xfd"
_DATES = range(2020_00_00, 2100_00_00)
LLM_C_HEADER_BYTES = 1024
_FEWEST_COUNTED_IDS = 32
_FEWEST_RISING_OFFSETS = 8
_MOST_FIELDS = 16


def foreign_format(stored: pa.NativeFile, token_dtype: str | None) -> str | None:
    """Says what a file is, and what to do about it, if its first bytes are a header."""
    size = stored.size()
    head = read_from(stored, 0)
    for signature, message in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return message
    after_offsets = 4 * (_number(head, 4) + 2)
    if read_from(stored, after_offsets).startswith(b'{"column_'):
        return f"it is a shard in MosaicML's MDS format. {_SAVE_AGAIN}"
    # llm.c's successors each take a date for their magic number.
    if _number(head, 4) in _DATES and not any(head[64:LLM_C_HEADER_BYTES] or b"\1"):
        return f"its header is like llm.c's, of the unknown kind {_number(head, 4)}. {_SAVE_AGAIN}"
    id_size = np.dtype(token_dtype or "uint64").itemsize
    for width in 4, 8:
        count = _number(head, width)
        # A number that is small, or no wider than an id, may well be one.
        if count >= _FEWEST_COUNTED_IDS and width > id_size and size == width + count * id_size:
            return f"it begins with its own length, which is no id. {_SAVE_AGAIN}"
    return None


def is_litdata(head: bytes, size: int) -> bool:
    """Says whether a file opens with a number of items, and then with the offsets of those."""
    items = _number(head, 4)
    offsets = np.frombuffer(head, "<u4", min(len(head) // 4, items + 2))[1:].astype(np.int64)
    if len(offsets) < 2 or offsets[0] != 4 * (items + 2) or (np.diff(offsets) < 0).any():
        return False
    return bool(offsets[-1] == size or len(offsets) >= _FEWEST_RISING_OFFSETS)


def foreign_item(head: bytes, size: int) -> str | None:
    """Says why an item of litdata is not an array of ids, given its first bytes and its size."""
    if head.startswith(_ZSTD):
        return _COMPRESSED_CHUNK
    # A record opens with the sizes of its fields.
    sizes = np.frombuffer(head, "<u4", min(len(head) // 4, _MOST_FIELDS)).astype(np.int64)
    if not size or size in np.cumsum(sizes + 4):
        return (
            "it is a chunk of litdata that holds records, not bare ids. Write it with "
            "item_loader=TokensLoader()."
        )
    return None


def read_from(stored: pa.NativeFile, start: int) -> bytes:
    """Returns as much as a header takes, or less where the file ends."""
    count = min(LLM_C_HEADER_BYTES, stored.size() - start)
    return bytes(stored.read_at(count, start)) if count > 0 else b""


def _number(head: bytes, width: int) -> int:
    return int.from_bytes(head[:width], "little")
