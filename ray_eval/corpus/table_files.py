"""Reads records from Parquet and Arrow files."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.corpus.table_values import values_of
from ray_eval.spec.job import Corpus

Batches = Iterator[pa.RecordBatch]

_BATCH_ROWS = 256
_BATCH_BYTES = 2**30
_END_OF_STREAM = b"\xff" * 4 + b"\0" * 4


def read_parquet(piece: Piece, corpus: Corpus) -> Records:
    with _open_seekable(piece.file) as stored:
        file = pq.ParquetFile(stored, page_checksum_verification=True)
        columns = fields.wanted(file.schema_arrow.names, corpus)
        first_rows = _row_groups_in(piece, file.metadata)

        def read_batches() -> Batches:
            for group in first_rows:
                size = _batch_rows(file.metadata.row_group(group), columns)
                yield from file.iter_batches(size, row_groups=[group], columns=columns)

        records = _records(read_batches, file.schema_arrow, stored.size(), corpus)
        yield from enumerate(records, start=min(first_rows.values(), default=0) + 1)


def read_arrow(piece: Piece, corpus: Corpus) -> Records:
    with _open_seekable(piece.file) as stored:
        size = stored.size()
        is_stream = stored.read_at(6, 0) != b"ARROW1"
        # A stream that is cut between two batches would just seem shorter.
        if is_stream and stored.read_at(8, max(size - 8, 0)) != _END_OF_STREAM:
            raise Unreadable("it is not Arrow, or is truncated. Copy or write it again.")

        def open_reader() -> Any:
            stored.seek(0)
            return pa.ipc.open_stream(stored) if is_stream else pa.ipc.open_file(stored)

        schema = open_reader().schema
        columns = fields.wanted(schema.names, corpus)

        def read_batches() -> Batches:
            file = open_reader()
            batches = file if is_stream else map(file.get_batch, range(file.num_record_batches))
            return (batch.select(columns) for batch in batches)

        yield from enumerate(_records(read_batches, schema, size, corpus), start=1)


def _row_groups_in(piece: Piece, metadata: pq.FileMetaData) -> dict[int, int]:
    """Returns a piece's row groups, each with its first row, as if all rows had the same size."""
    counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    total = max(sum(counts), 1)
    first_rows = {}
    first_row = 0
    for group, count in enumerate(counts):
        if piece.start <= piece.file.size * first_row // total < piece.stop:
            first_rows[group] = first_row
        first_row += count
    return first_rows


def _records(
    read_batches: Callable[[], Batches], schema: pa.Schema, file_size: int, corpus: Corpus
) -> Iterator[fields.Record]:
    """Yields the rows, with nested fields under dotted names."""
    if file_size <= limits.CHECKED_AHEAD_BYTES:
        for _ in _within_size_limit(read_batches(), file_size):
            pass
    # The columns that are not read come as nulls, so that a message can list them.
    decided = fields.decide(corpus, schema.names)
    empty = [pa.nulls(0, field.type) for field in schema]
    nulls = dict.fromkeys(name for name, _ in _flatten(schema, empty, decided))
    wanted = fields.wanted(list(nulls), corpus)
    for batch in _within_size_limit(read_batches(), file_size):
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            records = [nulls.copy() for _ in range(rows.num_rows)]
            for name, column in _flatten(rows.schema, rows.columns, decided):
                if name in wanted:
                    for record, value in zip(records, values_of(column, name), strict=True):
                        record[name] = value
            yield from records


def _within_size_limit(batches: Batches, file_size: int) -> Batches:
    size = 0
    for batch in batches:
        size += batch.get_total_buffer_size()  # `nbytes` fails on string views before pyarrow 24
        if limits.is_too_compressed(size, file_size):
            raise Unreadable(limits.TOO_COMPRESSED)
        yield batch


def _flatten(
    schema: Iterable[pa.Field], columns: list[pa.Array], corpus: Corpus
) -> Iterator[tuple[str, pa.Array]]:
    for field, column in zip(schema, columns, strict=True):
        if pa.types.is_struct(field.type) and not fields.is_of_chat(field.name, corpus):
            yield from _flatten(field.flatten(), column.flatten(), corpus)
        else:
            yield field.name, column


def _batch_rows(group: pq.RowGroupMetaData, columns: list[str]) -> int:
    """Returns how many of a group's rows can safely be read at once."""
    prefixes = tuple(f"{column}." for column in columns)
    size = 0
    stored_size = 0
    for number in range(group.num_columns):
        chunk = group.column(number)
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            size += chunk.total_uncompressed_size
            stored_size += chunk.total_compressed_size
    if limits.is_too_compressed(size, stored_size):
        raise Unreadable(limits.TOO_COMPRESSED)
    # Through a dictionary, every row may hold a value as large as the whole chunk.
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(size, 1)))


@contextmanager
def _open_seekable(file: CorpusFile) -> Iterator[pa.NativeFile]:
    with streams.opened(file) as stored:
        # In a name such as x.parquet.gzip, the suffix often tells of the pages' compression.
        if not file.compression or stored.read_at(4, 0) == b"PAR1":
            yield stored
            return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(streams.decompress(stored, file.compression))
            copy.flush()
            with pa.OSFile(copy.name) as decompressed:
                yield decompressed
