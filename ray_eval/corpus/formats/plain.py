"""Plain text, whole or by line or paragraph."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator

from ray_eval.core.errors import InputError
from ray_eval.corpus import limits, streams
from ray_eval.corpus.pieces import Piece, Suffixes
from ray_eval.corpus.streams import Records, Unreadable, is_blank
from ray_eval.spec.job import Corpus

_OPENS_JSON = re.compile(r'\s*(\[\s*)?(?=\{\s*")')


def read(piece: Piece, corpus: Corpus) -> Records:
    divide = {"file": _whole, "line": _lines, "paragraph": _paragraphs}[corpus.document_per]
    with streams.decoded(piece, corpus, "" if corpus.keep_line_ends else None) as decoded:
        for number, text in divide(decoded):
            if number == 1 and not corpus.format and _could_be_records(piece):
                _refuse_records(text)
            if (bad := streams.first_undecoded(text)) is None:
                yield number, text
            else:
                yield number + text.count("\n", 0, bad), InputError(streams.not_text(corpus))


def _whole(decoded: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    if len(text := decoded.read(limits.RECORD_BYTES + 1)) > limits.RECORD_BYTES:
        raise Unreadable(
            f"a text file is one record, and {limits.TOO_LONG} --document-per can do that."
        )
    yield 1, text


def _lines(decoded: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    return ((n, line.rstrip("\r\n")) for n, line in streams.lines(decoded) if not is_blank(line))


def _paragraphs(decoded: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for is_gap, run in itertools.groupby(streams.lines(decoded), lambda one: is_blank(one[1])):
        if not is_gap:
            (first, line), paragraph = next(run), io.StringIO(newline="")
            paragraph.write(line)
            for _, line in run:
                if paragraph.write(line) and paragraph.tell() > limits.RECORD_BYTES:
                    raise Unreadable(limits.TOO_LONG, first)
            yield first, paragraph.getvalue().rstrip("\r\n")


def _could_be_records(piece: Piece) -> bool:
    """Among source files, a notebook or a lock file is one more text."""
    kind = Suffixes.of(piece.file.location.name).kind
    return not piece.file.document_id or kind in ("", ".txt") or kind[1:].isdigit()


def _refuse_records(text: str) -> None:
    """JSON under another name would be scored, braces and all."""
    with contextlib.suppress(ValueError, RecursionError):
        if (found := _OPENS_JSON.match(text)) and json.JSONDecoder().raw_decode(text, found.end()):
            raise Unreadable("this looks like JSON. Give --format json or --format text.", 1)
