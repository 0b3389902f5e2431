"""Opens a store, and brings one of an earlier format up to date."""

import contextlib
import json

import polars as pl

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.store import layout
from ray_eval.store.cache import landmark
from ray_eval.store.files import StoreError
from ray_eval.store.replacing import finish_replacing
from ray_eval.store.schemas import FORMAT_VERSION
from ray_eval.store.store import Store, as_parquet, completed

_CHANGED = (
    "domains",
    "temperatures",
    "comparison_documents",
    "comparisons",
    "changes",
    "runs",
    "results",
)
_FLOORS = {"ppl_low": 1.0, "entropy_ppl_low": 1.0, "bpb_low": 0.0}


def open_store(
    out: str, patience: float = 0, *, writes: bool = False, migrates: bool = True
) -> Store:
    """A reader takes an earlier format as it is. A writer makes the store, or migrates it."""
    store = Store(Location.parse(out), patience)
    version = _format_of(store, writes)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(f"{store.root} has the newer format {version}. Upgrade ray-eval.")
    if writes and migrates and version < FORMAT_VERSION:
        _migrate(store)
    with contextlib.suppress(*() if writes else (StoreError,)):  # a reader may not write
        finish_replacing(store)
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


def _migrate(store: Store) -> None:
    """From format 1. The marker comes last, so one that is cut off is done again."""

    def bring_up(table: str, name: str) -> None:
        file = layout.inside(layout.table(table), name)
        if not name.endswith(".parquet") or (found := store.read_parquet(file)) is None:
            return
        old = pl.DataFrame(found)
        floors = (pl.col(name).clip(least) for name, least in _FLOORS.items() if name in old)
        if not (new := completed(table, found).with_columns(floors)).equals(old):
            store.write(file, as_parquet(table, new))

    files = [(t, name) for t in _CHANGED for name in store.sizes(layout.table(t), recursive=True)]
    store.each(lambda one: bring_up(*one), files)
    store.write(layout.MARKER, _marker())


def _marker() -> bytes:
    return json.dumps({"format": FORMAT_VERSION}).encode()
