"""A user's table of characters, in any of the forms that it may be given in."""

from collections.abc import Mapping, Sequence
from typing import Any


def numbered(table: Any) -> dict[str, int]:
    """Takes a string, a list, or a dict in either direction, and returns each character's id."""
    if not isinstance(table, Mapping | Sequence):
        raise TypeError("its characters have no order. Return a string, a list or a dict.")
    pairs = table.items() if isinstance(table, Mapping) else enumerate(table)
    ids: dict[Any, int] = {}
    for key, value in pairs:
        character, number = (value, key) if isinstance(value, str) else (key, value)
        ids[character] = int(number)
    is_text = all(isinstance(character, str) for character in ids)
    if not is_text or len(set(ids.values())) != len(table):
        raise ValueError("its table must give each character once, with an id of its own.")
    return ids
