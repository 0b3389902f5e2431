"""Groups items that need not be next to each other."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def grouped(items: Iterable[_T], key: Callable[[_T], object]) -> list[list[_T]]:
    groups: dict[object, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
