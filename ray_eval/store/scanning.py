"""A table's files as one polars LazyFrame, which checks each file that it reads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
from polars.io.plugins import register_io_source

from ray_eval.store import checksums, layout
from ray_eval.store.corrections import may_be_corrected
from ray_eval.store.earlier import EarlierStore
from ray_eval.store.files import StoreError
from ray_eval.store.formats import upgraded
from ray_eval.store.layout import StorePath
from ray_eval.store.schemas import (
    OF_EVERY_RESULT,
    RUN_TABLES,
    SCHEMAS,
)
from ray_eval.store.store import Store

_BYTES_AT_ONCE = 2**25


def scan(store: Store, table: str, key: str = "") -> pl.LazyFrame:
    """Returns all of a table, or its rows under one id."""
    folder = layout.table(table, key)
    schema = SCHEMAS.get(table) or store.declared_tables()[table]
    listed = store.sizes(folder, recursive=True).items()
    sizes = {layout.inside(folder, n): size for n, size in listed if n.endswith(".parquet")}
    if table in OF_EVERY_RESULT and not key:
        _warn_of_missing(store, table, set(map(_key_of, sizes)))

    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = sizes if rows is not None else _may_match(sizes, next(iter(schema)), predicate)
        for files in _in_groups(wanted):
            contents = store.each(lambda file: _checked(store, table, file), files)
            # A file of an earlier format lacks the later columns.
            frame = pl.scan_parquet(contents, schema=schema, missing_columns="insert")
            frame = upgraded(table, frame)
            if isinstance(store, EarlierStore):
                frame = _corrected(store, table, frame, columns, predicate)
            if rows is not None:
                head = frame.head(rows).collect()
                frame = head.lazy()
                rows -= len(head)
            frame = frame if predicate is None else frame.filter(predicate)
            yield (frame if columns is None else frame.select(columns)).collect()
            if rows == 0:
                return

    return register_io_source(frames, schema=schema) if sizes else pl.LazyFrame(schema=schema)


@contextmanager
def naming_damage(store: Store) -> Iterator[None]:
    """Polars wraps our error in one of its own, and does not say which file it could not read."""
    try:
        yield
    except (pl.exceptions.ComputeError, OSError):
        for table in SCHEMAS:
            for file in store.files_of(table):
                if store.read_parquet(file) is None:
                    raise _damaged(store, table, file) from None
        raise


def _corrected(
    store: EarlierStore,
    table: str,
    rows: pl.LazyFrame,
    columns: list[str] | None,
    predicate: pl.Expr | None,
) -> pl.LazyFrame:
    """Corrects only what the query will see, since each correction reads a result's sums."""
    filtered_by = [] if predicate is None else predicate.meta.root_names()
    is_seen = columns is None or any(map(may_be_corrected, [*columns, *filtered_by]))
    if not store.corrects(table) or not is_seen:
        return rows
    if predicate is not None and not any(map(may_be_corrected, filtered_by)):
        rows = rows.filter(predicate.any().over(pl.first()))
    return store.corrected(table, rows.collect()).lazy()


def _checked(store: Store, table: str, file: StorePath) -> bytes:
    content = store.read(file)
    if content is None or not checksums.is_intact(content):
        raise _damaged(store, table, file)
    return content


def _damaged(store: Store, table: str, file: StorePath) -> StoreError:
    cure = (
        "Delete its folder" if table in RUN_TABLES else "Delete its folder, and run its job again"
    )
    return StoreError(f"{store.locate(file)} is damaged. {cure}.")


def _warn_of_missing(store: Store, table: str, present: set[str]) -> None:
    missing = sorted(store.finished() - present)
    if missing:
        warnings.warn(
            f"{table} lacks the rows of {len(missing):,} result(s), such as {missing[0]}. Run "
            "their job again.",
            stacklevel=4,
        )


def _may_match(
    sizes: dict[StorePath, int], id_column: str, predicate: pl.Expr | None
) -> dict[StorePath, int]:
    """A filter on the id alone is answered by the folders' names."""
    if predicate is None or set(predicate.meta.root_names()) != {id_column}:
        return sizes
    keys = set(pl.DataFrame({id_column: map(_key_of, sizes)}).filter(predicate)[id_column])
    return {file: size for file, size in sizes.items() if _key_of(file) in keys}


def _key_of(file: StorePath) -> str:
    return file.split("/")[1]


def _in_groups(sizes: dict[StorePath, int]) -> Iterator[list[StorePath]]:
    group = []
    total = 0
    for file, size in sizes.items():
        group.append(file)
        total += size
        if total >= _BYTES_AT_ONCE:
            yield group
            group = []
            total = 0
    if group:
        yield group
