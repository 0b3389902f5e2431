"""CSV and TSV, with a header in the first line."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.errors import InputError
from ray_eval.job import Corpus

_CURES = {
    "csv": "Put a text that holds commas or quotes in quotes, and double the quotes in it.",
    "tsv": "If this file does not quote its fields, give --format raw-tsv.",
    "raw-tsv": "A text may hold no tab or line end here. If fields are quoted, give --format tsv.",
}


def read(piece: Piece, corpus: Corpus) -> Records:
    cure = _CURES[piece.file.format]
    with streams.decoded(piece, corpus) as decoded:
        rows = _rows(streams.lines(decoded), piece.file.format, corpus)
        for number, header in itertools.islice(rows, 1):
            names = _names(header, number, corpus)
        for number, row in rows:
            if isinstance(row, InputError):
                yield number, row
            elif len(row) != len(names):
                fault = f"this has {len(row)} field(s), and the header {len(names)}."
                yield number, InputError(f"{fault} {cure}")
            else:
                yield number, {name: cell or None for name, cell in zip(names, row, strict=True)}


def _names(header: Any, number: int, corpus: Corpus) -> list[str]:
    if isinstance(header, InputError):
        raise Unreadable(str(header), number)
    names = [name.strip() for name in header]
    if not fields.has_content(names, corpus):
        missing = fields.missing(fields.content_field(corpus), names)
        raise Unreadable(f"{missing} The header must come first: remove any title.", number)
    for name, count in Counter(names).items():
        if count > 1 and fields.is_wanted(name, corpus):
            raise Unreadable(f"{count} columns are named {name!r}. Rename one.", number)
    return names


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
    while True:
        try:
            row: Any = next(rows)
            if streams.first_undecoded("".join(row)) is not None:
                row = InputError(streams.not_text(corpus))
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"the quotes do not pair up ({error}). {_CURES[kind]}"
            if len(taken) > 1:  # skipping it would drop the good records that it ran over
                raise Unreadable(fault, taken[0][0]) from None
            row = InputError(fault)
        yield taken[0][0], row
        taken.clear()
