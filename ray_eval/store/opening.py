"""Opens a store, and brings one of an earlier format up to date."""

import json

import polars as pl

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.store import layout
from ray_eval.store.cache import landmark
from ray_eval.store.corrections import INTERVALS
from ray_eval.store.earlier import EarlierStore
from ray_eval.store.files import StoreError
from ray_eval.store.formats import FORMAT_VERSION, upgraded_file
from ray_eval.store.layout import StorePath
from ray_eval.store.replacing import finish_replacing
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store, as_parquet

# The tables that each format changed.
_CHANGED = {
    2: ("comparison_documents", "runs"),
    3: ("documents", "spans", "changes", "outcomes", *INTERVALS),
    4: ("results", "comparisons"),
    5: ("comparisons", "runs", "outcomes"),
    6: ("results", "changes", "runs"),
    7: ("results", "comparisons", "suite_members"),
}


def open_store(
    out: str, patience: float = 0, *, writes: bool = False, migrates: bool = True
) -> Store:
    """A reader leaves an earlier format as it is. A writer makes the store, or migrates it."""
    store = Store(Location.parse(out), patience)
    version = _format_of(store, writes)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(f"{store.root} has the newer format {version}. Upgrade ray-eval.")
    try:
        finish_replacing(store)  # before the migration, since a draft is of the store's format
    except StoreError:
        if writes:  # a reader may have no right to write
            raise
    if version < FORMAT_VERSION:
        earlier = EarlierStore(store.root, patience, version=version)
        if not (writes and migrates):
            return earlier
        _migrate(earlier)
    return store


def _format_of(store: Store, writes: bool) -> object:
    marker = store.locate(layout.MARKER)
    try:
        if marker.size() is None:
            if not writes:
                raise InputError(f"{store.root} holds no results. Give the job's --out.")
            marker.write(_marker())
        elif writes:
            with landmark(store):  # or a store that is read-only would be waited for
                pass
        return json.loads(marker.read())["format"]
    except OSError as error:
        raise InputError(
            f"Cannot use {store.root} as the store ({summarize(error)}). Give --out a folder "
            "or a bucket that you can write to."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(f"{marker} is not ray-eval's. Give --out another folder.") from None


def _migrate(store: EarlierStore) -> None:
    """Rewrites the tables that changed. The marker comes last, so one that is cut off is redone."""
    later = (tables for since, tables in _CHANGED.items() if since > store.version)
    changed = [table for tables in later for table in tables]
    for table in dict.fromkeys(changed):
        store.each(lambda file: _migrate_file(store, file), store.files_of(table))
    store.write(layout.MARKER, _marker())


def _migrate_file(store: EarlierStore, file: StorePath) -> None:
    stored = store.read_parquet(file)
    if stored is None:
        return
    table = layout.table_of(file)
    old = pl.DataFrame(stored)
    new = store.corrected(table, upgraded_file(table, stored))
    if not new.equals(old):
        store.write(file, as_parquet(new, SCHEMAS[table]))


def _marker() -> bytes:
    return json.dumps({"format": FORMAT_VERSION}).encode()
