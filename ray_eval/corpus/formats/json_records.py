"""JSON Lines, and a JSON array of records or of strings. The first character tells which."""

import io
import json
import re
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import Corpus

_CURE = 'Write a record on each line, such as {"text": "..."}, or one array of records.'
_AHEAD = 2**16
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def read(piece: Piece, corpus: Corpus) -> Records:
    with streams.decoded(Piece.whole(piece.file), corpus) as decoded:
        if (cursor := _Cursor(decoded)).peek() == "[":
            if not piece.start:  # an array is read in one piece
                yield from _array(cursor, corpus)
            return
    with streams.decoded(piece, corpus) as decoded:
        for number, marked in streams.lines(decoded):
            # Files that were put end to end keep their byte-order marks.
            if (line := marked.removeprefix("\ufeff")) and not line.isspace():
                yield number, _record(line, corpus)


def _record(line: str, corpus: Corpus) -> Any:
    if streams.first_undecoded(line) is not None:
        return InputError(streams.not_text(corpus))
    try:
        record = json.loads(line)
    except ValueError as error:
        return InputError(f"this is not a line of JSON ({_reason(error)}). {_CURE}")
    except RecursionError:
        return InputError(limits.TOO_DEEP)
    return _checked(record)


def _array(cursor: "_Cursor", corpus: Corpus) -> Records:
    cursor.step()
    separator = cursor.step() if cursor.peek() == "]" else ","
    while separator == ",":
        cursor.peek()
        line, (value, source) = cursor.line, cursor.value(corpus)
        if streams.first_undecoded(source) is not None:
            yield line, InputError(streams.not_text(corpus))
        else:
            yield line, value if isinstance(value, str | None) else _checked(value)
        separator = cursor.step()
    if separator != "]":
        fault = "a comma is missing" if separator else "the array is truncated"
        raise Unreadable(f"{fault}. {_CURE}", cursor.line)
    if cursor.peek():
        raise Unreadable(f"more follows the array's end. {_CURE}", cursor.line)


def _checked(record: Any) -> Any:
    if not isinstance(record, dict):
        return InputError(f"this is {fields.kind(record)}, not a record. {_CURE}")
    level: list[Any] = [record]
    for _ in range(limits.NESTING):
        values = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [v for some in values for v in some if isinstance(v, (dict, list))]):
            return record
    return InputError(limits.TOO_DEEP)


def _reason(error: ValueError) -> str:
    is_placed = isinstance(error, json.JSONDecodeError)
    return f"{error.msg}: column {error.colno}" if is_placed else str(error)  # type: ignore[attr-defined]


class _Cursor:
    """Walks through JSON of any length, and holds about one value of it at a time."""

    def __init__(self, decoded: io.TextIOWrapper) -> None:
        self._decoded, self._text, self._at = decoded, "", 0
        self.line = 1

    def peek(self) -> str:
        """Goes to the next character that is not white space. Gives nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def step(self) -> str:
        character = self.peek()
        self._at += len(character)
        return character

    def value(self, corpus: Corpus) -> tuple[Any, str]:
        """The next value, and its source."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise Unreadable(limits.TOO_DEEP, self.line) from None
            except ValueError as error:
                place = getattr(error, "pos", self._at)
                may_go_on = "Unterminated" in str(error) or place > len(self._text) - 16
                if may_go_on and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._at, place)
                reason = getattr(error, "msg", error)
                fault = f"the array is broken or truncated ({reason}). {_CURE}"
                is_text = "\0" not in self._text
                raise Unreadable(fault if is_text else streams.not_text(corpus), line) from None
            if end < len(self._text) or not self._read_more():
                source = self._text[self._at : end]
                self._advance(end)
                return value, source

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed in linear time."""
        if (held := len(self._text) - self._at) > limits.RECORD_BYTES:
            raise Unreadable(limits.TOO_LONG, self.line)
        if more := self._decoded.read(min(max(held, _AHEAD), limits.RECORD_BYTES + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
