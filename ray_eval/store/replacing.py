"""Replaces a result or a comparison whole, or not at all.

Its new files are first written to a draft, which is a small store of its own. Once that is marked
as ready, the old row goes, the tables are copied, and the new row comes last. Whoever opens the
store next ends a copy that was cut off. So even plain polars never meets new tables under an old
row.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import polars as pl

from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.origins import copy_records
from ray_eval.store.records import Result
from ray_eval.store.store import Store

_READY = StorePath("ready")
"""It lists the row's folder, and then the new files and the folders whose other files go."""


@contextmanager
def replacing(store: Store, table: str, key: str, others: Iterable[str]) -> Iterator[Store]:
    """Yields the store to write to. The row in `table` marks the `others` as finished.

    Any of those that is not written again is deleted.
    """
    row_files = store.files_of(table, key)
    if not row_files:
        yield store
        return
    folder = layout.pending(key, uuid.uuid4().hex)
    store.write(layout.inside(folder, layout.MARKER), b"")
    draft = Store(store.locate(folder), store.patience)
    for file in row_files:
        draft.write(file, store.read(file) or b"")
    yield draft
    files = [name for name in store.sizes(folder, recursive=True) if name.endswith(".parquet")]
    cleared = [layout.table(name, key) for name in others]
    draft.write(_READY, "\n".join([layout.table(table, key), *files, *cleared]).encode())
    _copy_in(store, folder)


def copy_result(source: Store, source_id: str, target: Store, result: Result) -> None:
    """Gives the target a result whose tables the source has under another id."""
    tokenizer = layout.tokenizer(result.tokenizer_fingerprint)
    if not target.holds(tokenizer):
        target.write(tokenizer, source.read(tokenizer) or b"")
    for name, columns in source.declared_tables().items():
        target.declare_table(name, columns)
    if result.records_id:
        copy_records(source, target, result.records_id)
    tables = source.result_tables()
    with replacing(target, "results", result.evaluation_id, tables) as store:
        for name, columns in tables.items():
            files = source.files_of(name, source_id)
            if files:
                frames = (pl.read_parquet(source.read(file) or b"") for file in files)
                store.write_table(name, result.evaluation_id, frames, columns)
        store.write_result(result.to_row())


def finish_replacing(store: Store) -> None:
    for name in store.sizes(layout.pending(), recursive=True):
        if name.endswith(f"/{_READY}"):
            _copy_in(store, layout.pending(name.removesuffix(f"/{_READY}")))


def _copy_in(store: Store, draft: StorePath) -> None:
    """Copies a draft in. Several may at once: its files go only when one of them has ended."""
    listed = store.read(layout.inside(draft, _READY))
    if not listed:
        return
    row_folder, *paths = map(StorePath, listed.decode().splitlines())
    files = [path for path in paths if path.endswith(".parquet")]
    rows = {f: store.read(layout.inside(draft, f)) for f in files if f.startswith(row_folder)}
    if None in rows.values():
        return

    for file in _files_in(store, row_folder):
        if store.read(file) != rows.get(file):
            store.delete(file)
    tables = [file for file in files if file not in rows]
    for file in tables:
        content = store.read(layout.inside(draft, file))
        if content:
            store.write(file, content)
    folders = {layout.parent(file) for file in tables} | (set(paths) - set(files))
    for folder in folders:
        for stale in set(_files_in(store, folder)) - set(tables):
            store.delete(stale)
    for file, row in rows.items():
        store.write(file, row or b"")
    store.delete(layout.inside(draft, _READY))
    store.delete(draft)


def _files_in(store: Store, folder: StorePath) -> list[StorePath]:
    names = store.sizes(folder)
    return [layout.inside(folder, name) for name in names if name.endswith(".parquet")]
