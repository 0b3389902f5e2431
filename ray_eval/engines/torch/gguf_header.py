"""What a GGUF file says of itself. The `gguf` package takes seconds, and reads only disks."""

import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_STRING = 2**26
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, from that of any of them."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """An array is given as its length."""

    def of_model(self, key: str) -> Any:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError if it is not one."""

    def number(form: str) -> Any:
        return struct.unpack(f"<{form}", file.read(struct.calcsize(form)))[0]

    def value(kind: int) -> Any:
        if kind == _STRING:
            return file.read(min(number("Q"), _LONGEST_STRING)).decode(errors="replace")
        if kind == _ARRAY:
            inner, length = number("I"), number("Q")
            for _ in range(length):
                value(inner)
            return length
        return number(_NUMBERS[kind])

    try:
        if file.read(4) != b"GGUF" or number("I") not in (2, 3):
            raise ValueError("it does not begin as a GGUF file of version 2 or 3")
        _tensors, keys = number("Q"), number("Q")
        return Header({value(_STRING): value(number("I")) for _ in range(keys)})
    except (struct.error, KeyError):
        raise ValueError("its header is truncated or damaged") from None
