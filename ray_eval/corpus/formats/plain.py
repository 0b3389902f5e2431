"""Plain text, whole or by line or paragraph."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator

from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.errors import InputError
from ray_eval.job import Corpus


def read(piece: Piece, corpus: Corpus) -> Records:
    divide = {"file": _whole, "line": _lines, "paragraph": _paragraphs}[corpus.document_per]
    with streams.decoded(piece, corpus, "" if corpus.keep_line_ends else None) as decoded:
        for number, text in divide(decoded):
            if number == 1 and not corpus.format:
                _refuse_records(text, corpus)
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
    return ((n, line.rstrip("\r\n")) for n, line in streams.lines(decoded) if not line.isspace())


def _paragraphs(decoded: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for is_blank, run in itertools.groupby(streams.lines(decoded), lambda one: one[1].isspace()):
        if not is_blank:
            (first, line), paragraph = next(run), io.StringIO(newline="")
            paragraph.write(line)
            for _, line in run:
                if paragraph.write(line) and paragraph.tell() > limits.RECORD_BYTES:
                    raise Unreadable(limits.TOO_LONG, first)
            yield first, paragraph.getvalue().rstrip("\r\n")


def _refuse_records(text: str, corpus: Corpus) -> None:
    """JSON Lines under another name would be scored, braces and all."""
    with contextlib.suppress(ValueError, RecursionError):
        if text[:1] == "{" and fields.has_content(json.loads(text.partition("\n")[0]), corpus):
            raise Unreadable("this looks like JSON Lines. Give --format json or --format text.", 1)
