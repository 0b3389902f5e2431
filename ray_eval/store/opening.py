"""Opens a store, and brings one of an earlier format up to date."""

import json

import polars as pl

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.store import layout
from ray_eval.store.cache import landmark
from ray_eval.store.files import StoreError
from ray_eval.store.formats import FORMAT_VERSION, upgraded_file
from ray_eval.store.layout import StorePath
from ray_eval.store.replacing import finish_replacing
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store, as_parquet

_CHANGED_IN_FORMAT_2 = (
    "domains",
    "temperatures",
    "comparison_documents",
    "comparisons",
    "changes",
    "runs",
)
_CHANGED_IN_FORMAT_3 = ("documents", "spans", "domains", "comparisons", "changes", "outcomes")
# Format 1 let intervals extend below a loss of 0.
_FLOORS = {"ppl_low": 1.0, "entropy_ppl_low": 1.0, "bpb_low": 0.0}


def open_store(
    out: str, patience: float = 0, *, writes: bool = False, migrates: bool = True
) -> Store:
    """A reader takes an earlier format as it is. A writer makes the store, or migrates it."""
    store = Store(Location.parse(out), patience)
    version = _format_of(store, writes)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(f"{store.root} has the newer format {version}. Upgrade ray-eval.")
    try:
        finish_replacing(store)  # before the migration, since a draft is of the store's format
    except StoreError:
        if writes:  # a reader may have no right to write
            raise
    if writes and migrates and version < FORMAT_VERSION:
        _migrate(store, version)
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


def _migrate(store: Store, version: int) -> None:
    """Rewrites the tables that changed. The marker comes last, so one that is cut off is redone."""
    tables = {*_CHANGED_IN_FORMAT_3, *(_CHANGED_IN_FORMAT_2 if version < 2 else ())}
    for table in *sorted(tables), "results":
        store.each(lambda file: _migrate_file(store, file), store.files_of(table))
    store.write(layout.MARKER, _marker())


def _migrate_file(store: Store, file: StorePath) -> None:
    stored = store.read_parquet(file)
    if stored is None:
        return
    table = layout.table_of(file)
    old = pl.DataFrame(stored)
    floors = [pl.col(name).clip(least) for name, least in _FLOORS.items() if name in old]
    new = upgraded_file(table, stored).with_columns(floors)
    if not new.equals(old):
        store.write(file, as_parquet(new, SCHEMAS[table]))


def _marker() -> bytes:
    return json.dumps({"format": FORMAT_VERSION}).encode()
