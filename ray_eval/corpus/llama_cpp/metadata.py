"""Copies a GGUF file's metadata byte for byte, so that its vocabulary can travel without it."""

import mmap
import struct
from pathlib import Path

Entries = dict[str, bytes]
"""By key, each value as it is stored: its type, and then its bytes."""

# GGUF's codes for the types of values, and the sizes of its numbers.
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_STRING = 8
_ARRAY = 9
_ALIGNMENT = 32
_OPENING = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and keys
_LENGTH = struct.Struct("<Q")
_KIND = struct.Struct("<I")


def read_entries(path: Path) -> Entries:
    """Steps over the values without decoding them, which is many times as fast."""
    entries = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            at = _OPENING.size
            for _ in range(_OPENING.unpack_from(data)[-1]):
                start = _end_of(data, at, _STRING)
                key = data[at + _LENGTH.size : start].decode()
                at = _end_of(data, start + _KIND.size, *_KIND.unpack_from(data, start))
                entries[key] = data[start:at]
        except (struct.error, KeyError, OverflowError, UnicodeDecodeError):
            raise ValueError("its header is truncated or damaged") from None
    return entries


def file_of(entries: Entries) -> bytes:
    """Returns a GGUF file that has these entries and no tensor."""
    parts = [_OPENING.pack(b"GGUF", 3, 0, len(entries))]
    for key, value in sorted(entries.items()):
        parts += [_LENGTH.pack(len(key.encode())), key.encode(), value]
    whole = b"".join(parts)
    return whole + bytes(-len(whole) % _ALIGNMENT)


def text_in(entries: Entries, key: str) -> str | None:
    return entries[key][_KIND.size + _LENGTH.size :].decode() if key in entries else None


def integer_in(entries: Entries, key: str) -> int | None:
    return int.from_bytes(entries[key][_KIND.size :], "little") if key in entries else None


def _end_of(data: mmap.mmap, at: int, kind: int, count: int = 1) -> int:
    """Returns where `count` values of one type end."""
    if kind == _ARRAY:
        return _end_of(data, at + 12, *struct.unpack_from("<IQ", data, at))
    if kind != _STRING:
        return at + _SIZES[kind] * count
    read_length = _LENGTH.unpack_from
    for _ in range(count):
        at += 8 + read_length(data, at)[0]
    return at
