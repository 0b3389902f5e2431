"""Reads records from the formats that are text: plain text, JSON, CSV and TSV."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, limits, mmlu_files, streams
from ray_eval.corpus.pieces import FileName, Piece
from ray_eval.corpus.streams import Lines, Records, Unreadable
from ray_eval.spec.job import Corpus

_START_OF_RECORDS = re.compile(r'\s*(\[\s*)?(?=\{\s*")')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()
_READ_AHEAD_CHARS = 2**16
_JSON_CURE = 'Write a record on each line, such as {"text": "..."}, or one array of records.'
_CSV_CURES = {
    "csv": "Put a text that holds commas or quotes in quotes, and double the quotes in it.",
    "tsv": "If this file does not quote its fields, give --format raw-tsv.",
    "raw-tsv": "A text may hold no tab or line end here. If fields are quoted, give --format tsv.",
}


# Plain text


def read_plain(piece: Piece, corpus: Corpus) -> Records:
    """Yields a text file whole, by line or by paragraph."""
    divide = {"file": _whole_text, "line": _lines, "paragraph": _paragraphs}[corpus.document_per]
    with streams.decoded(piece, corpus, "" if corpus.keep_line_ends else None) as stream:
        for number, text in divide(stream):
            if number == 1 and not corpus.format and _is_misnamed_json(piece, text):
                raise Unreadable("this looks like JSON. Give --format json or --format text.", 1)
            bad_index = streams.first_undecoded(text)
            if bad_index is None:
                yield number, text
            else:
                bad_line = number + text.count("\n", 0, bad_index)
                yield bad_line, InputError(streams.not_text_message(corpus))


def _whole_text(stream: io.TextIOWrapper) -> Lines:
    text = stream.read(limits.RECORD_BYTES + 1)
    if len(text) > limits.RECORD_BYTES:
        raise Unreadable(
            f"a text file is one record, and {limits.TOO_LONG} --document-per can do that."
        )
    yield 1, text


def _lines(stream: io.TextIOWrapper) -> Lines:
    for number, line in streams.lines(stream):
        if not _is_blank(line):
            yield number, line.rstrip("\r\n")


def _paragraphs(stream: io.TextIOWrapper) -> Lines:
    for is_gap, lines in itertools.groupby(streams.lines(stream), lambda pair: _is_blank(pair[1])):
        if not is_gap:
            yield _join_paragraph(lines)


def _join_paragraph(lines: Lines) -> tuple[int, str]:
    first_number, first_line = next(lines)
    paragraph = io.StringIO(newline="")
    paragraph.write(first_line)
    for _, line in lines:
        paragraph.write(line)
        if paragraph.tell() > limits.RECORD_BYTES:
            raise Unreadable(limits.TOO_LONG, first_number)
    return first_number, paragraph.getvalue().rstrip("\r\n")


def _is_blank(line: str) -> bool:
    return not line.strip(" \t\r\n")


def _is_misnamed_json(piece: Piece, text: str) -> bool:
    """Recognizes JSON records under another extension, which would be scored braces and all."""
    extension = FileName.parse(piece.file.location.name).extension
    is_generic_name = extension in ("", ".txt") or extension[1:].isdigit()
    if piece.file.document_id and not is_generic_name:
        return False  # Among source files, a notebook or a lock file is one more text.
    start = _START_OF_RECORDS.match(text)
    if not start:
        return False
    try:
        _DECODER.raw_decode(text, start.end())
    except (ValueError, RecursionError):
        return False
    return True


# JSON


def read_json(piece: Piece, corpus: Corpus) -> Records:
    """Yields the records of JSON Lines or of one array. The first character tells which it is."""
    with streams.decoded(Piece.whole(piece.file), corpus) as stream:
        reader = _ArrayReader(stream, corpus)
        if reader.peek() == "[":
            if piece.start == 0:  # The first piece reads all of an array.
                yield from reader.records()
            return
    with streams.decoded(piece, corpus) as stream:
        for number, line in streams.lines(stream):
            line = line.removeprefix("\ufeff")  # Concatenated files keep their byte-order marks.
            if line and not line.isspace():
                yield number, _parse_line(line, corpus)


def _parse_line(line: str, corpus: Corpus) -> Any:
    if streams.first_undecoded(line) is not None:
        return InputError(streams.not_text_message(corpus))
    try:
        return _record_or_error(json.loads(line))
    except RecursionError:
        return InputError(limits.TOO_DEEP)
    except json.JSONDecodeError as error:
        reason = f"{error.msg}: column {error.colno}"
    except ValueError as error:  # Python limits the digits of a number.
        reason = str(error)
    return InputError(f"this is not a line of JSON ({reason}). {_JSON_CURE}")


def _record_or_error(value: Any) -> Any:
    if not isinstance(value, dict):
        return InputError(f"this is {fields.describe_type(value)}, not a record. {_JSON_CURE}")
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        deeper = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            deeper += [item for item in items if isinstance(item, (dict, list))]
        if not deeper:
            return value
        level = deeper
    return InputError(limits.TOO_DEEP)


class _ArrayReader:
    """Reads a JSON array of any length, and holds about one item of it at a time.

    The standard library parses each item. ijson would stream the array, but it refuses the NaN
    that Python's `json` writes, turns half a character into "?", and names no line in an error.
    """

    def __init__(self, stream: io.TextIOWrapper, corpus: Corpus) -> None:
        self._stream = stream
        self._not_text = streams.not_text_message(corpus)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while True:
            match = _NOT_SPACE.search(self._buffer, self._position)
            if match:
                self._advance(match.start())
                return match[0]
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""

    def records(self) -> Records:
        self._take()  # the opening bracket
        separator = self._take() if self.peek() == "]" else ","
        while separator == ",":
            self.peek()
            line = self._line
            yield line, self._take_item()
            separator = self._take()
        if separator != "]":
            fault = "a comma is missing" if separator else "the array is truncated"
            raise Unreadable(f"{fault}. {_JSON_CURE}", self._line)
        if self.peek():
            raise Unreadable(f"more follows the array's end. {_JSON_CURE}", self._line)

    def _take(self) -> str:
        character = self.peek()
        self._position += len(character)
        return character

    def _take_item(self) -> Any:
        value, end = self._parse_value()
        source = self._buffer[self._position : end]
        self._advance(end)
        if streams.first_undecoded(source) is not None:
            return InputError(self._not_text)
        return value if isinstance(value, str | None) else _record_or_error(value)

    def _parse_value(self) -> tuple[Any, int]:
        """Returns the next value and its end, and reads on for as long as it may be incomplete."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise Unreadable(limits.TOO_DEEP, self._line) from None
            except ValueError as error:
                position = getattr(error, "pos", self._position)
                may_go_on = "Unterminated" in str(error) or position > len(self._buffer) - 16
                if not (may_go_on and self._read_more()):
                    raise self._syntax_error(getattr(error, "msg", error), position) from None
            else:
                if end < len(self._buffer) or not self._read_more():
                    return value, end

    def _syntax_error(self, reason: object, position: int) -> Unreadable:
        line = self._line + self._buffer.count("\n", self._position, position)
        if "\0" in self._buffer:
            return Unreadable(self._not_text, line)
        return Unreadable(f"the array is broken or truncated ({reason}). {_JSON_CURE}", line)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is unparsed, so that a long value is parsed in linear time."""
        unparsed = len(self._buffer) - self._position
        if unparsed > limits.RECORD_BYTES:
            raise Unreadable(limits.TOO_LONG, self._line)
        wanted = max(unparsed, _READ_AHEAD_CHARS)
        more = self._stream.read(min(wanted, limits.RECORD_BYTES + 1 - unparsed))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)


# CSV and TSV


def read_csv(piece: Piece, corpus: Corpus) -> Records:
    """Yields the rows of a CSV or TSV file whose first line is its header."""
    with streams.decoded(piece, corpus) as stream:
        lines = mmlu_files.with_header(streams.lines(stream), piece.file, corpus)
        rows = _csv_rows(lines, piece.file.format, corpus)
        first = next(rows, None)
        if first is None:
            return
        number, header = first
        names = _column_names(header, number, corpus)
        # A header that has a space after each separator shows that the rows have one too.
        is_padded = all(name == f" {name.strip()}" for name in header[1:])
        subject = mmlu_files.subject_in_name(piece.file, corpus)

        for number, row in rows:
            if len(row) != 1 and not any(row):  # This is a spreadsheet's blank line.
                yield number, streams.BLANK_ROW
                continue
            fault = _fault_in_row(row, header, piece.file.format, corpus)
            if fault:
                yield number, InputError(fault)
                continue
            if is_padded:
                row[1:] = [cell.removeprefix(" ") for cell in row[1:]]
            record = {name: cell or None for name, cell in zip(names, row, strict=True)}
            if subject and fields.get(record, "subject", None) is None:
                record["subject"] = subject
            yield number, record


def _column_names(header: list[str], number: int, corpus: Corpus) -> list[str]:
    if streams.first_undecoded("".join(header)) is not None:
        raise Unreadable(streams.not_text_message(corpus), number)
    names = [name.strip() for name in header]
    if not fields.has_content(names, corpus):
        missing = fields.missing_message(fields.content_field(corpus), names)
        raise Unreadable(f"{missing} The header must come first: remove any title.", number)
    fields.wanted(names, corpus)  # This refuses two columns of one name.
    return names


def _fault_in_row(row: list[str], header: list[str], dialect: str, corpus: Corpus) -> str | None:
    if streams.first_undecoded("".join(row), allows_nul=True) is not None:
        return streams.not_text_message(corpus)
    if len(row) != len(header):
        return f"this has {len(row)} field(s), and the header {len(header)}. {_CSV_CURES[dialect]}"
    if len(row) > 1 and row[1:] == header[1:] and row[0].endswith(header[0]):
        return "this is the header again. Remove it."
    for name, cell in zip(header, row, strict=True):
        if name.startswith(" ") and cell.startswith(' "') and cell.endswith('"'):
            return "there is a space before a quoted field. Remove the spaces after the separators."
    return None


def _csv_rows(lines: Lines, dialect: str, corpus: Corpus) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of its first line. A quoted field may span several lines."""
    header = next((pair for pair in lines if not pair[1].isspace()), None)
    if header is None:
        return
    row_start = 0
    row_lines: list[str] = []  # the first and the last line of the row that is being read
    blanks: list[int] = []  # the blank lines before it

    def feed() -> Iterator[str]:
        nonlocal row_start
        size = 0
        for number, line in itertools.chain([header], lines):
            if not row_lines:
                if not line.strip(" \r\n"):
                    blanks.append(number)
                    continue
                row_start = number
                size = 0
            row_lines[1:] = [line]
            size += len(line)
            if size > limits.RECORD_BYTES:
                raise Unreadable(f"{limits.TOO_LONG} Or a quote is not closed.", row_start)
            yield line

    # Spreadsheets write semicolons where the comma is the decimal mark.
    delimiter = max(",;\t", key=header[1].count) if dialect == "csv" else "\t"
    quote = None if dialect == "raw-tsv" else '"'
    may_be_raw_tsv = dialect == "tsv" and not corpus.format
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_BYTES))
    try:
        for row in csv.reader(feed(), delimiter=delimiter, quotechar=quote, strict=True):
            is_suspect = may_be_raw_tsv and len(row_lines) > 1
            if is_suspect and all(line.count("\t") == len(row) - 1 for line in row_lines):
                raise csv.Error(
                    "they run over lines that look like records, unless --format is tsv"
                )
            if len(row) == 1:  # A table of one column writes a null as a blank line.
                yield from ((number, []) for number in blanks)
            yield row_start, row
            blanks.clear()
            row_lines.clear()
    except csv.Error as error:  # Nothing says where the next record begins.
        fault = f"the quoting is ambiguous ({error}). {_CSV_CURES[dialect]}"
        raise Unreadable(fault, row_start) from None
