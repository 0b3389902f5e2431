"""Reads a piece's documents, and names the place of what is wrong with one."""

from collections.abc import Callable, Iterator

from ray_eval.core.errors import InputError
from ray_eval.corpus import table_files, text_files, token_files
from ray_eval.corpus.documents import Document, broken_document, make_document
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.pretokenized import make_token_documents
from ray_eval.corpus.streams import BLANK_ROW, Place, Records, Unreadable
from ray_eval.spec.job import Corpus, Format

_READERS: dict[Format, Callable[[Piece, Corpus], Records]] = {
    "text": text_files.read_plain,
    "json": text_files.read_json,
    "csv": text_files.read_csv,
    "tsv": text_files.read_csv,
    "raw-tsv": text_files.read_csv,
    "parquet": table_files.read_parquet,
    "arrow": table_files.read_arrow,
    "tokens": token_files.read_tokens,
}


def read_documents(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    """Yields a document for each record, or several for a packed row. A null text is empty."""
    holds_ids = corpus.tokens_field or piece.file.format == "tokens"
    blank_rows = 0
    for number, record in _read_rows(piece, corpus):
        if record is BLANK_ROW:
            blank_rows += 1
            continue
        place = Place(piece, number)
        try:
            if isinstance(record, InputError):
                raise record
            if holds_ids:
                documents = make_token_documents(record, place, corpus)
            else:
                documents = [make_document(record, place, corpus)]
        except InputError as error:
            if not corpus.skip_broken:
                raise InputError(f"{place}: {error}") from None
            documents = [broken_document(record, piece.file, corpus)]
        if blank_rows:
            documents[0] = documents[0]._replace(rows=1 + blank_rows)
            blank_rows = 0
        yield from documents


def read_records(piece: Piece, corpus: Corpus) -> Records:
    return (pair for pair in _read_rows(piece, corpus) if pair[1] is not BLANK_ROW)


def _read_rows(piece: Piece, corpus: Corpus) -> Records:
    try:
        yield from _READERS[piece.file.format](piece, corpus)
    except Unreadable as fault:
        raise InputError(f"{Place(piece, fault.line)}: {fault.message}") from None
    except InputError as error:
        raise InputError(f"{piece.file.location}: {error}") from None
