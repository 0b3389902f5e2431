"""Replaces a result or a comparison whole, or not at all.

Its new files are first written to a small store of their own. Once that is marked as ready, the old
row goes, the tables are copied, and the new row comes last. Whoever opens the store next ends a
copy that was cut off. So even plain polars never meets new tables under an old row.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store

_READY = StorePath("ready")


@contextmanager
def replacing(store: Store, table: str, key: str) -> Iterator[Store]:
    """Yields the store to write to. `table` is the one whose row marks the others as finished."""
    rows = layout.table(table, key)
    if not (names := store.sizes(rows)):
        yield store
        return
    store.write(layout.inside(folder := layout.pending(key, uuid.uuid4().hex), layout.MARKER), b"")
    draft = Store(store.locate(folder), store.patience)
    for file in (layout.inside(rows, name) for name in names):
        if content := store.read(file):
            draft.write(file, content)
    yield draft
    files = [name for name in store.sizes(folder, recursive=True) if name.endswith(".parquet")]
    draft.write(_READY, "\n".join([rows, *files]).encode())
    _copy_in(store, folder)


def finish_replacing(store: Store) -> None:
    for name in store.sizes(layout.pending(), recursive=True):
        if name.endswith(f"/{_READY}"):
            _copy_in(store, layout.pending(name.removesuffix(f"/{_READY}")))


def _copy_in(store: Store, folder: StorePath) -> None:
    """Several may do this at once. A file of the draft is gone only when one of them has ended."""
    if not (listed := store.read(layout.inside(folder, _READY))):
        return
    rows_folder, *files = map(StorePath, listed.decode().splitlines())
    rows = {f: store.read(layout.inside(folder, f)) for f in files if f.startswith(rows_folder)}
    if None in rows.values():
        return
    for file in _files_in(store, rows_folder):
        if store.read(file) != rows.get(file):
            store.delete(file)
    tables = [file for file in files if file not in rows]
    for file in tables:
        if content := store.read(layout.inside(folder, file)):
            store.write(file, content)
    for table in {StorePath(file.rpartition("/")[0]) for file in tables}:
        for stale in set(_files_in(store, table)) - set(tables):
            store.delete(stale)
    for file, row in rows.items():
        store.write(file, row or b"")
    store.delete(layout.inside(folder, _READY))
    store.delete(folder)


def _files_in(store: Store, folder: StorePath) -> list[StorePath]:
    return [layout.inside(folder, n) for n in store.sizes(folder) if n.endswith(".parquet")]
