"""A user's table of characters, in any of the forms that it may be given in."""

from collections.abc import Mapping, Sequence
from typing import Any


def numbered(table: Any) -> dict[str, int]:
    if not isinstance(table, Mapping | Sequence):
        raise TypeError("its characters have no order. Return a string, a list or a dict.")
    pairs = list(table.items() if isinstance(table, Mapping) else enumerate(table))
    ids: dict[Any, int] = dict((b, int(a)) if isinstance(b, str) else (a, int(b)) for a, b in pairs)
    is_text = all(isinstance(character, str) for character in ids)
    if not (is_text and len(pairs) == len(set(ids.values()))):
        raise ValueError("its table must give each character once, with an id of its own.")
    return ids
