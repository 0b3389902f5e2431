"""Where a corpus's documents come from: the tables `records` and `corpus_files`."""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.store import layout
from ray_eval.store.corpora import read_file
from ray_eval.store.layout import StorePath
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store, as_parquet

_RECORDS_PER_FILE = 2**16  # or a part more, which bounds the memory


def write_records(store: Store, corpus: TokenizedCorpus) -> str | None:
    """Writes them unless they are there, and returns their id. Joined documents have none."""
    if not corpus.parts[0].records_name:
        return None
    if not store.has_table("records", corpus.key):
        contents = (as_parquet(frame, SCHEMAS["records"]) for frame in _numbered(store, corpus))
        first = next(contents)
        for number, content in enumerate(contents, 1):
            store.write(layout.table_file("records", corpus.key, number), content)
        store.write(layout.table_file("records", corpus.key), first)  # It marks them as whole.
    return corpus.key


def copy_records(source: Store, target: Store, records_id: str) -> None:
    if not target.has_table("records", records_id):
        for file in reversed(source.files_of("records", records_id)):
            target.write(file, source.read(file) or b"")


def write_corpus_files(store: Store, corpus: CorpusFiles) -> None:
    """Notes where its files are now, since a corpus keeps its results when they move."""
    found = [(file.number, file.location.url, file.checksum) for file in corpus.files]
    rows = pl.DataFrame(found, ["file_number", "file", "checksum"], orient="row").with_columns(
        corpus_fingerprint=pl.lit(corpus.fingerprint),
        corpus=pl.lit(corpus.name),
        found_at=corpus.found_at,
    )
    content = as_parquet(rows, SCHEMAS["corpus_files"])
    store.write(list_of_files(corpus.fingerprint, corpus.name), content)


def list_of_files(fingerprint: str, name: str) -> StorePath:
    return layout.row_file("corpus_files", fingerprint, [name])


def _numbered(store: Store, corpus: TokenizedCorpus) -> Iterator[pl.DataFrame]:
    """Counts the documents and each file's rows, which the tasks that read them could not."""
    last_file = last_row = -1
    _, first_parts = np.unique(corpus.record_starts[:-1] // _RECORDS_PER_FILE, return_index=True)
    for start, stop in itertools.pairwise([*first_parts, len(corpus.parts)]):
        names = [part.records_name for part in corpus.parts[start:stop]]
        listed = store.each(lambda name: pl.DataFrame(read_file(store, corpus, name)), names)
        row_before = pl.when(file_number=last_file).then(last_row).otherwise(-1)
        records = pl.concat(listed).with_columns(
            records_id=pl.lit(corpus.key),
            document=pl.int_range(pl.len()) + int(corpus.record_starts[start]),
            row=pl.col("rows").cast(pl.Int64).cum_sum().over("file_number") + row_before,
        )
        last_file, last_row = records.select("file_number", "row").row(-1)
        yield records
