"""Reads the lists and records that a CSV file holds as text."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

_NOTATION = re.compile(
    r"""
    (?P<string> '(?:[^'\\]|\\.)*+'? | "(?:[^"\\]|\\.)*+"? )
    | (?P<gap> (?<![\[({,:\s]) \s++ (?![\])},:]|$) )
    | (?P<null> \bnan\b )
    | ,\s*dtype=[^)]* | \b(?:array|np\.\w+)(?=\()
    """,
    re.VERBOSE | re.DOTALL,
)


def unpacked(cell: object) -> Any:
    """Returns the list or record that a text spells, and any other value as it is.

    It may be in JSON, or as pandas writes a list, a tuple or a NumPy array. Nothing is executed.
    """
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{", "(")):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell, parse_constant=lambda _: None)
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            value = ast.literal_eval(_NOTATION.sub(_as_python, cell.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    # NumPy shortens long arrays with dots.
    if isinstance(value, list | tuple) and ... not in value:
        return list(value)
    is_record = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    return value if is_record else cell


def is_null(value: object) -> bool:
    return value is None or value != value  # pandas has NaN for an empty cell.


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return ","  # NumPy writes none, and Python would join ['a' 'b'] into one string.
    if match["null"]:
        return "None"
    return match["string"] or ""
