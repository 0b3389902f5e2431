"""Parquet and Arrow."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.job import Corpus

_ROWS = 256
_BATCH_BYTES = 2**30
_END_OF_STREAM = b"\xff" * 4 + b"\0" * 4


def read_parquet(piece: Piece, corpus: Corpus) -> Records:
    with _seekable(piece.file) as stored:
        file = pq.ParquetFile(stored, page_checksum_verification=True)
        names = file.schema_arrow.names
        wanted = [name for name in names if fields.is_wanted(name, corpus)]
        rows_before = 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            # Row groups are dealt out as if their rows lay evenly over the file's bytes.
            begins = piece.file.size * rows_before // max(file.metadata.num_rows, 1)
            if piece.start <= begins < piece.stop:
                size = _batch_size(group, wanted)
                batches = file.iter_batches(size, row_groups=[number], columns=wanted)
                yield from enumerate(_records(batches, names), start=rows_before + 1)
            rows_before += group.num_rows


def read_arrow(piece: Piece, corpus: Corpus) -> Records:
    with _seekable(piece.file) as stored:
        if stored.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(stored)
            batches = map(file.get_batch, range(file.num_record_batches))
        elif stored.read_at(8, max(stored.size() - 8, 0)) == _END_OF_STREAM:
            stored.seek(0)
            batches = file = pa.ipc.open_stream(stored)
        else:  # cut between two batches, a stream would just be shorter
            raise Unreadable("it is not Arrow, or is cut short. Copy or write it again.")
        wanted = [name for name in file.schema.names if fields.is_wanted(name, corpus)]
        chosen = (batch.select(wanted) for batch in batches)
        slices = (one.slice(at, _ROWS) for one in chosen for at in range(0, len(one), _ROWS))
        yield from enumerate(_records(slices, file.schema.names), start=1)


def _records(batches: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[dict[str, object]]:
    """Columns that were not read are null, so that a message can list them."""
    blank = dict.fromkeys(names)
    return (blank | record for batch in batches for record in batch.to_pylist())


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
