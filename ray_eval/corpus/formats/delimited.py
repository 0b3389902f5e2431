"""CSV and TSV, with a header in the first line."""

import csv
import itertools
from collections.abc import Iterator

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import Corpus

_CURES = {
    "csv": "Put a text that holds commas or quotes in quotes, and double the quotes in it.",
    "tsv": "If this file does not quote its fields, give --format raw-tsv.",
    "raw-tsv": "A text may hold no tab or line end here. If fields are quoted, give --format tsv.",
}


def read(piece: Piece, corpus: Corpus) -> Records:
    with streams.decoded(piece, corpus) as decoded:
        rows = _rows(streams.lines(decoded), piece.file.format, corpus)
        for number, header in itertools.islice(rows, 1):
            names = _names(header, number, corpus)
            # A header that has a space after each separator shows that the rows have one too.
            padding = " " * all(name == f" {name.strip()}" for name in header[1:])
        for number, row in rows:
            if len(row) > 1 and not any(row):
                continue  # a spreadsheet's blank line
            if fault := _fault(row, header, piece.file.format, corpus):
                yield number, InputError(fault)
            else:
                cells = [row[0], *(cell.removeprefix(padding) for cell in row[1:])]
                yield number, {name: cell or None for name, cell in zip(names, cells, strict=True)}


def _names(header: list[str], number: int, corpus: Corpus) -> list[str]:
    if streams.first_undecoded("".join(header)) is not None:
        raise Unreadable(streams.not_text(corpus), number)
    names = [name.strip() for name in header]
    if not fields.has_content(names, corpus):
        missing = fields.missing(fields.content_field(corpus), names)
        raise Unreadable(f"{missing} The header must come first: remove any title.", number)
    fields.wanted(names, corpus)  # which refuses two of one name
    return names


def _fault(row: list[str], header: list[str], kind: str, corpus: Corpus) -> str | None:
    if streams.first_undecoded("".join(row), allows_nul=True) is not None:
        return streams.not_text(corpus)
    if len(row) != len(header):
        return f"this has {len(row)} field(s), and the header {len(header)}. {_CURES[kind]}"
    if len(row) > 1 and row[1:] == header[1:] and row[0].endswith(header[0]):
        return "this is the header again. Remove it."
    for name, cell in zip(header, row, strict=True):
        if name[:1] == " " and cell[:2] == ' "' and cell[-1] == '"':
            return "there is a space before a quoted field. Remove the spaces after the separators."
    return None


def _rows(lines: Iterator[tuple[int, str]], kind: str, corpus: Corpus) -> Records:
    """Without blank lines. A quoted field may run over several lines."""
    if not (first := next((one for one in lines if not one[1].isspace()), None)):
        return
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        for number, line in itertools.chain([first], lines):
            if not taken and not line.strip(" \r\n"):
                continue
            size = len(line) + (size if taken else 0)
            taken.append((number, line))
            del taken[1:-1]
            if size > limits.RECORD_BYTES:
                raise Unreadable(f"{limits.TOO_LONG} Or a quote is not closed.", taken[0][0])
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_BYTES))
    # Spreadsheets write semicolons where the comma is the decimal mark.
    delimiter = max(",;\t", key=first[1].count) if kind == "csv" else "\t"
    rows = csv.reader(
        feed(), delimiter=delimiter, quotechar=None if kind == "raw-tsv" else '"', strict=True
    )
    try:
        for row in rows:
            tabs = [line.count("\t") for _, line in taken]
            if kind == "tsv" and not corpus.format and tabs == [len(row) - 1] * 2:
                raise csv.Error(
                    "they run over lines that look like records, unless --format is tsv"
                )
            yield taken[0][0], row
            taken.clear()
    except csv.Error as error:  # where the next record begins is anyone's guess
        fault = f"the quoting is ambiguous ({error}). {_CURES[kind]}"
        raise Unreadable(fault, taken[0][0]) from None
