"""Reads documents from plain text, JSON Lines and Parquet."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus.listing import Piece
from ray_eval.errors import InputError, suggest, summarize
from ray_eval.job import Corpus

# A document is tokenized in one call, which takes over a hundred times its size in memory.
MAX_DOCUMENT_BYTES = 100 * 10**6
_TOO_LONG = f"a document may have {MAX_DOCUMENT_BYTES // 10**6} MB at most. Split it."
_NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8."


class Document(NamedTuple):
    text: str
    id: str | None = None
    domain: str | None = None


def read_documents(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    """Every record of the piece. A null text comes as an empty one."""
    readers = {"text": _read_text, "jsonl": _read_json_lines, "parquet": _read_parquet}
    return readers[piece.file.format](piece, corpus)


def _read_text(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    file = piece.file
    if file.size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{file.location}: a text file is one document, and {_TOO_LONG}")
    try:
        text = io.TextIOWrapper(io.BytesIO(file.location.read()), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file.location}, line {line}: {_NOT_UTF8}") from None
    yield Document(text, file.document_id)


def _read_json_lines(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    with io.BufferedReader(piece.file.location.open(), 4 * 2**20) as file:
        if piece.start:  # the line that is under way here belongs to the piece before
            file.seek(piece.start - 1)
            file.readline(MAX_DOCUMENT_BYTES + 1)
        offset = file.tell()
        while offset < piece.stop and (line := file.readline(MAX_DOCUMENT_BYTES + 1)):
            try:
                if record := _parse_line(line):
                    yield _document(record[0], corpus)
            except InputError as error:
                place = f"{piece.file.location}, line {_line_number(file, offset)}"
                raise InputError(f"{place}: {error}") from None
            offset += len(line)


def _parse_line(line: bytes) -> list[dict[str, Any]]:
    """The line's record, or none if it is blank."""
    if len(line) > MAX_DOCUMENT_BYTES:
        raise InputError(_TOO_LONG)
    cure = 'Write one record on each line, such as {"text": "..."}.'
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return []
        record = json.loads(text)
    except UnicodeDecodeError:
        raise InputError(_NOT_UTF8) from None
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg}: column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise InputError(f"this is not a line of JSON ({reason}). {cure}") from None
    if not isinstance(record, dict):
        raise InputError(f"this is {_kind(record)}, not a record. {cure}")
    return [record]


def _line_number(file: io.BufferedReader, offset: int) -> int:
    file.seek(0)
    blocks = (file.read(min(2**22, offset - at)) for at in range(0, offset, 2**22))
    return 1 + sum(block.count(b"\n") for block in blocks)


def _read_parquet(piece: Piece, corpus: Corpus) -> Iterator[Document]:
    location = piece.file.location
    with location.open() as opened:
        try:
            file = pq.ParquetFile(opened)
            for row, record in _rows(file, piece, corpus):
                try:
                    yield _document(record, corpus)
                except InputError as error:
                    raise InputError(f"{location}, row {row}: {error}") from None
        except (pa.ArrowInvalid, UnicodeDecodeError, OSError) as error:
            if isinstance(error, OSError) and not location.is_local:
                raise  # it may be an outage
            raise InputError(
                f"{location} is not whole Parquet ({summarize(error)}). Write it again."
            ) from None


def _rows(file: pq.ParquetFile, piece: Piece, corpus: Corpus) -> Iterator[tuple[int, Any]]:
    names = file.schema_arrow.names
    columns = {"id"}.intersection(names)
    for field in filter(None, (corpus.text_field, corpus.id_field, corpus.domain_field)):
        column = field if field in names else field.partition(".")[0]
        if column not in names:
            raise InputError(f"{piece.file.location}: {_missing(field, names)}")
        columns.add(column)
    rows_before = 0
    for group in range(file.num_row_groups):
        # Row groups are dealt out as if their rows lay evenly over the file's bytes.
        begins = piece.file.size * rows_before // max(file.metadata.num_rows, 1)
        if piece.start <= begins < piece.stop:
            batches = file.iter_batches(256, row_groups=[group], columns=sorted(columns))
            records = (record for batch in batches for record in batch.to_pylist())
            yield from enumerate(records, start=rows_before + 1)
        rows_before += file.metadata.row_group(group).num_rows


def _document(record: dict[str, Any], corpus: Corpus) -> Document:
    text = _field(record, corpus.text_field)
    if not isinstance(text, str | None):
        raise InputError(
            f"the field {corpus.text_field!r} holds {_kind(text)}, not text. Mend the record, "
            "or name another field with --text-field."
        )
    identifier = _field(record, corpus.id_field) if corpus.id_field else record.get("id")
    domain = _field(record, corpus.domain_field) if corpus.domain_field else None
    if isinstance(domain, dict | list):
        raise InputError(
            f"the field {corpus.domain_field!r} holds {_kind(domain)}, not a domain's name. "
            "A dot goes into a nested record, as in meta.source."
        )
    document = Document(text or "", *(None if v is None else str(v) for v in (identifier, domain)))
    try:
        if sum(len(value.encode()) for value in document if value) > MAX_DOCUMENT_BYTES:
            raise InputError(_TOO_LONG)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{half} is half of a character. Mend or remove it.") from None
    return document


def _field(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    value: Any = record
    for key in name.split("."):
        if value is None:
            break
        if not isinstance(value, dict) or key not in value:
            raise InputError(_missing(name, _paths(record)))
        value = value[key]
    return value


def _paths(record: dict[str, Any]) -> list[str]:
    nested = [f"{k}.{inner}" for k, v in record.items() if isinstance(v, dict) for inner in v]
    return [*record, *nested]


def _missing(field: str, present: list[str]) -> str:
    cure = suggest(field, present) if present else "The record has no fields."
    return f"there is no field {field!r}. {cure} Name fields with --text-field or --domain-field."


def _kind(value: object) -> str:
    kinds = {dict: "a record", list: "a list", str: "a string", int: "a number", float: "a number"}
    return kinds.get(type(value), f"a value of type {type(value).__name__}")
