"""Parquet and Arrow."""

import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.spec.job import Corpus

_ROWS = 256
_BATCH_BYTES = 2**30
_END_OF_STREAM = b"\xff" * 4 + b"\0" * 4


def read_parquet(piece: Piece, corpus: Corpus) -> Records:
    with _seekable(piece.file) as stored:
        file = pq.ParquetFile(stored, page_checksum_verification=True)
        wanted = fields.wanted(file.schema_arrow.names, corpus)
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        firsts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        # Row groups are dealt out as if their rows lay evenly over the file's bytes.
        begins = [piece.file.size * first // max(firsts[-1], 1) for first in firsts[:-1]]
        own = [number for number, at in enumerate(begins) if piece.start <= at < piece.stop]

        def batches() -> Iterator[pa.RecordBatch]:
            for number in own:
                size = _batch_size(groups[number], wanted)
                yield from file.iter_batches(size, row_groups=[number], columns=wanted)

        records = _records(batches, file.schema_arrow, stored.size(), corpus)
        yield from enumerate(records, start=firsts[min(own, default=0)] + 1)


def read_arrow(piece: Piece, corpus: Corpus) -> Records:
    with _seekable(piece.file) as stored:
        is_file, size = stored.read_at(6, 0) == b"ARROW1", stored.size()
        # Cut between two batches, a stream would just be shorter.
        if not is_file and stored.read_at(8, max(size - 8, 0)) != _END_OF_STREAM:
            raise Unreadable("it is not Arrow, or is truncated. Copy or write it again.")

        def reader() -> Any:
            stored.seek(0)
            return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stored)

        def batches() -> Iterator[pa.RecordBatch]:
            file = reader()
            every = map(file.get_batch, range(file.num_record_batches)) if is_file else file
            return (batch.select(fields.wanted(file.schema.names, corpus)) for batch in every)

        yield from enumerate(_records(batches, reader().schema, size, corpus), start=1)


def _records(
    batches: Callable[[], Iterator[pa.RecordBatch]], schema: pa.Schema, size: int, corpus: Corpus
) -> Iterator[dict[str, object]]:
    """Nested fields go by dotted names. Those not read are null, so that a message lists them."""

    def checked() -> Iterator[pa.RecordBatch]:
        unpacked = 0
        for batch in batches():
            if limits.is_too_packed(unpacked := unpacked + batch.nbytes, size):
                raise Unreadable(limits.TOO_PACKED)
            yield batch

    if size <= limits.SCOUTED:
        deque(checked(), maxlen=0)
    blank = dict.fromkeys(_flat(schema.empty_table()).column_names)
    wanted = fields.wanted(list(blank), corpus)
    for batch in checked():
        for rows in _flat(pa.table(batch)).select(wanted).to_batches(_ROWS):
            yield from (blank | record for record in rows.to_pylist())


def _flat(table: pa.Table) -> pa.Table:
    return _flat(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _batch_size(group: pq.RowGroupMetaData, wanted: list[str]) -> int:
    chunks = (group.column(number) for number in range(group.num_columns))
    read = [c for c in chunks if any(f"{c.path_in_schema}.".startswith(f"{n}.") for n in wanted)]
    unpacked = sum(chunk.total_uncompressed_size for chunk in read)
    if limits.is_too_packed(unpacked, sum(chunk.total_compressed_size for chunk in read)):
        raise Unreadable(limits.TOO_PACKED)
    # Through a dictionary, every row may hold a value as large as the whole chunk.
    return max(1, min(_ROWS, _BATCH_BYTES // max(unpacked, 1)))


@contextmanager
def _seekable(file: CorpusFile) -> Iterator[pa.NativeFile]:
    with streams.opened(file) as stored:
        # In a name such as x.parquet.gzip, the suffix often tells of the pages' compression.
        if not file.compression or stored.read_at(4, 0) == b"PAR1":
            yield stored
            return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(streams.unpacked(stored, file.compression))
            copy.flush()
            with pa.OSFile(copy.name) as unpacked:
                yield unpacked
