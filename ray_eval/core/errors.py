"""The errors that users see, and helpers for wording them."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_WHITESPACE = str.maketrans(" \t\n", "␣⇥↵")
_OUT_OF_MEMORY = (
    "memoryerror",
    "out of memory",
    "allocate memory",
    "allocation error",
    "bad_alloc",
    "_alloc_failed",  # the status of cuBLAS, cuDNN and their like
)


class InputError(ValueError):
    """The job or its input is wrong, and nothing was scored."""


class BrokenModel(InputError):
    """A model is where the job says, and its files are at fault."""


class NothingToScore(InputError):
    """The text leaves no token to predict."""


class HubUnavailable(InputError):
    """The hub did not answer, so nothing is known of the name that it was asked for."""


class EvaluationError(RuntimeError):
    """Something did not finish. Running the job again takes up what is left.

    `results` holds the rows of the evaluations that did finish, where the job ran to its end.
    """

    def __init__(self, message: str, results: "pl.DataFrame | None" = None) -> None:
        super().__init__(message)
        self.results = results


class BadScores(EvaluationError):
    """An engine's answer cannot be used, and asking again would not help."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns the cure for a word that is not among the known ones."""
    choices = sorted(known)
    close = get_close_matches(word.lower(), choices, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    if len(choices) > 20:
        choices = [*choices[:20], "…"]
    return f"Choose from: {', '.join(choices)}."


def summarize(error: BaseException) -> str:
    """Words an exception in one line."""
    is_for_users = isinstance(error, InputError | EvaluationError)
    text = str(error) if is_for_users else f"{type(error).__name__}: {error}"
    return textwrap.shorten(text, 500, placeholder=" …")


def is_out_of_memory(error: BaseException) -> bool:
    """Allocators and engines report it with different types, and wrap each other's errors."""
    words = f"{type(error).__name__} {error}".lower()
    if any(sign in words for sign in _OUT_OF_MEMORY):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def printable(text: str) -> str:
    """Escapes control characters, so that no text steers a terminal or reverses a line."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def visible(token: str) -> str:
    """Marks spaces, tabs and line ends, and escapes every other character that prints nothing.

    A combining mark with no letter before it is put on a dotted circle.
    """
    marked = token.translate(_WHITESPACE)
    if token and unicodedata.category(token[0]).startswith("M"):
        marked = f"◌{marked}"
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in marked)
