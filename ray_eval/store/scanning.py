"""A table's files as one polars LazyFrame."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow.dataset

from ray_eval.store import layout
from ray_eval.store.files import StoreError
from ray_eval.store.schemas import SCHEMAS, TABLES
from ray_eval.store.store import Store


def scan(store: Store, table: str, key: str = "") -> pl.LazyFrame:
    """All of a table, or its rows under one id."""
    folder = store.table_folder(table, key)
    names = folder.files(recursive=True)
    paths = [(folder / name).path for name in names if name.endswith(".parquet")]
    if not paths:
        return pl.LazyFrame(schema=SCHEMAS[table])
    if folder.is_local:
        return pl.scan_parquet(paths, glob=False, hive_partitioning=False)
    # Through pyarrow, so that the credentials that wrote the store also read it.
    return pl.scan_pyarrow_dataset(pyarrow.dataset.dataset(paths, filesystem=folder.filesystem))


@contextmanager
def naming_damage(store: Store) -> Iterator[None]:
    """Polars does not say which of a table's files it could not read."""
    try:
        yield
    except (pl.exceptions.ComputeError, pyarrow.ArrowException, OSError):
        for table in SCHEMAS:
            for name in store.sizes(layout.table(table), recursive=True):
                file = layout.inside(layout.table(table), name)
                if name.endswith(".parquet") and store.read_parquet(file, []) is None:
                    cure = "Delete it" + ", and score again with --rescore" * (table in TABLES)
                    raise StoreError(f"{store.locate(file)} is damaged. {cure}.") from None
        raise
