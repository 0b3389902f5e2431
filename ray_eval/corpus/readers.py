"""Reads a piece's documents, and names the place of what is wrong with one."""

from collections.abc import Callable, Iterator

from ray_eval.core.errors import InputError
from ray_eval.corpus.documents import Document, Place, document_of
from ray_eval.corpus.formats import columnar, delimited, json_records, plain, token_files
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.pretokenized import document_of_ids
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import Corpus, Format

_READERS: dict[Format, Callable[[Piece, Corpus], Records]] = {
    "text": plain.read,
    "json": json_records.read,
    "csv": delimited.read,
    "tsv": delimited.read,
    "raw-tsv": delimited.read,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
    "tokens": token_files.read,
}


def read_documents(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    """One for every record of the piece. A null text comes as an empty one."""
    for number, record in read_records(piece, corpus):
        place = Place(piece, number)
        try:
            if isinstance(record, InputError):
                raise record
            is_of_ids = corpus.tokens_field or piece.file.format == "tokens"
            document = (document_of_ids if is_of_ids else document_of)(record, place, corpus)
        except InputError as error:
            if not corpus.skip_broken:
                raise InputError(f"{place}: {error}") from None
            document = Document("", skip="broken")
        yield document


def read_records(piece: Piece, corpus: Corpus) -> Records:
    try:
        yield from _READERS[piece.file.format](piece, corpus)
    except Unreadable as fault:
        raise InputError(f"{Place(piece, fault.line)}: {fault.message}") from None
    except InputError as error:
        raise InputError(f"{piece.file.location}: {error}") from None
