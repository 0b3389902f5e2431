"""Reads what a GGUF file says of itself.

The `gguf` package would take seconds for this, and reads only from disks.
"""

import math
import os
import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# GGUF's codes for the types of values, and for numbers their `struct` formats.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_VERSIONS = [struct.pack("<I", version) for version in (2, 3)]
_LONGEST_STRING = 2**26
_USUAL_ALIGNMENT = 32

ROPE_FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = {"rope_factors_long.weight", "rope_factors_short.weight"}


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a model, given that of any of them."""
    split = _SPLIT_NAME.fullmatch(name)
    if not split:
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    """It is in NumPy's order, so a matrix's rows come first."""
    kind: int
    """ggml's code for its type."""
    offset: int
    """Where it starts in the file."""

    @property
    def size(self) -> int:
        """Returns its bytes, or 0 for a type that is newer than the `gguf` package."""
        import gguf

        values, size = gguf.GGML_QUANT_SIZES.get(self.kind, (1, 0))
        return int(math.prod(self.shape) // values * size)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """An array of strings is given as its length."""
    places: dict[str, range]
    """Where in the file each key is stored, with its value."""
    tensors: dict[str, StoredTensor]

    @property
    def architecture(self) -> str | None:
        return self.metadata.get("general.architecture")

    @property
    def file_size(self) -> int:
        """Returns the bytes that the file must have to hold its tensors."""
        return max((tensor.offset + tensor.size for tensor in self.tensors.values()), default=0)

    def of_model(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError if the file is no GGUF file, or ends within its header."""

    def number(form: str) -> Any:
        return struct.unpack(f"<{form}", file.read(struct.calcsize(form)))[0]

    def value(kind: int) -> Any:
        if kind == _STRING:
            return file.read(min(number("Q"), _LONGEST_STRING)).decode(errors="replace")
        if kind == _ARRAY:
            return array(number("I"), number("Q"))
        return number(_NUMBERS[kind])

    def array(kind: int, length: int) -> Any:
        if kind in _NUMBERS:
            items = struct.Struct(f"<{min(length, _LONGEST_STRING)}{_NUMBERS[kind]}")
            return list(items.unpack(file.read(items.size)))
        if kind != _STRING:
            return [value(kind) for _ in range(length)]
        for _ in range(length):  # a vocabulary has a few hundred thousand
            file.seek(_LENGTH.unpack(file.read(_LENGTH.size))[0], os.SEEK_CUR)
        return length

    metadata = {}
    places = {}
    tensors = {}
    if file.read(4) != b"GGUF" or file.read(4) not in _VERSIONS:
        raise ValueError("it does not begin as a GGUF file of version 2 or 3")
    try:
        tensor_count = number("Q")
        for _ in range(number("Q")):
            start = file.tell()
            key = value(_STRING)
            metadata[key] = value(number("I"))
            places[key] = range(start, file.tell())
        for _ in range(tensor_count):
            name = value(_STRING)
            shape = [number("Q") for _ in range(number("I"))]
            tensors[name] = StoredTensor(tuple(reversed(shape)), number("I"), number("Q"))
    except (struct.error, KeyError, ValueError, OverflowError):
        raise ValueError("its header is truncated or damaged") from None
    alignment = metadata.get("general.alignment") or _USUAL_ALIGNMENT
    start = math.ceil(file.tell() / alignment) * alignment
    placed = {name: one._replace(offset=start + one.offset) for name, one in tensors.items()}
    return Header(metadata, places, placed)


def excerpt(file: BinaryIO, header: Header, keys: Collection[str]) -> bytes:
    """Returns a GGUF file that has these keys, byte for byte, and no tensor."""
    parts = [b"GGUF", _VERSIONS[-1], _LENGTH.pack(0), _LENGTH.pack(len(keys))]
    for key in sorted(keys):
        file.seek(header.places[key].start)
        parts.append(file.read(len(header.places[key])))
    whole = b"".join(parts)
    return whole + bytes(-len(whole) % _USUAL_ALIGNMENT)
