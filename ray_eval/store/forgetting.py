"""Removes results, and everything derived from them."""

from dataclasses import dataclass

import polars as pl

from ray_eval.core.errors import InputError, suggest
from ray_eval.store import layout
from ray_eval.store.index import indexed_results
from ray_eval.store.layout import StorePath
from ray_eval.store.schemas import COMPARISON_TABLES
from ray_eval.store.store import Row, Store
from ray_eval.store.sums import released
from ray_eval.store.views import WHOLE_ID

_SHORTEST_ID = 6
_IDS_IN = {"changes": ("evaluation_id", "reference_id"), "outcomes": ("evaluation_id",)}


@dataclass(frozen=True)
class Forgotten:
    results: list[Row]
    renamed: set[str]
    """The ids among them that lose a name, and stay under another."""
    comparisons: int
    changes: int
    size: int
    """In bytes."""


def forget(store: Store, which: str, dry_run: bool) -> Forgotten:
    """A result's row goes last, so that a command that was cut off can be given again."""
    stored = indexed_results(store)
    is_chosen = _chosen(stored, which)
    rows, others = stored.filter(is_chosen), stored.filter(~is_chosen)
    ids = set(rows["evaluation_id"]) - set(others["evaluation_id"])
    wholes = set(rows.select(WHOLE_ID).to_series()) - set(others.select(WHOLE_ID).to_series())
    comparisons = store.comparisons_of(ids)
    paths = [
        *(layout.table(table, key) for key in comparisons for table in reversed(COMPARISON_TABLES)),
        *_named_after(store, layout.SHARDS, {*ids, *comparisons}),
        *(
            p
            for model in _inside(store, layout.cache("references"))
            for p in _named_after(store, model, wholes)
        ),
        *(p for kind in (False, True) for p in released(store, layout.sums(by_token=kind), ids)),
        *(layout.table(table, key) for table in store.result_tables() for key in ids),
        *(
            layout.row_file("results", key, names)
            for key, *names in rows["evaluation_id", "model", "corpus"].rows()
        ),
    ]
    size = sum(store.each(lambda path: _size(store, path), paths))
    changes, _ = (_drop_rows(store, table, ids, dry_run) for table in _IDS_IN)
    if not dry_run:
        for path in *paths, *(layout.table("results", key) for key in ids):
            store.delete(path)
        indexed_results(store)  # so that the index holds no copy either
    return Forgotten(
        rows.to_dicts(), set(rows["evaluation_id"]) - ids, len(comparisons), changes, size
    )


def _chosen(stored: pl.DataFrame, which: str) -> pl.Expr:
    if which in stored["model"]:
        return pl.col("model") == which
    ids = sorted({key for key in stored["evaluation_id"] if key.startswith(which)})
    if len(which) < _SHORTEST_ID or not ids:  # a slip of the hand must not match an id
        cure = suggest(which, set(stored["model"])) if len(stored) else "It is empty."
        cure = f"Give {_SHORTEST_ID} characters of an id or more." if ids else cure
        raise InputError(f"The store has no evaluation or model {which!r}. {cure}")
    if len(ids) > 1:
        raise InputError(f"Several ids begin with {which}: {', '.join(ids)}. Give one.")
    return pl.col("evaluation_id").is_in(ids)


def _drop_rows(store: Store, table: str, ids: set[str], dry_run: bool) -> int:
    """From a table that has a file for each run. Returns how many."""

    def drop(key: str) -> int:
        if (found := store.read_parquet(layout.table_file(table, key))) is None:
            return 0
        hangs = pl.any_horizontal(pl.col(_IDS_IN[table]).is_in(ids).fill_null(False))
        kept = pl.DataFrame(found).filter(~hangs)  # in the format that it has
        if len(kept) < len(found) and not dry_run:
            store.write_parquet(layout.table_file(table, key), kept.to_arrow())
        return len(found) - len(kept)

    return sum(store.each(drop, store.keys(table)))


def _inside(store: Store, folder: StorePath) -> list[StorePath]:
    return [layout.inside(folder, name) for name in store.locate(folder).entries()]


def _named_after(store: Store, folder: StorePath, ids: set[str]) -> list[StorePath]:
    return [p for p in _inside(store, folder) if p.rpartition("/")[2].startswith(tuple(ids))]


def _size(store: Store, path: StorePath) -> int:
    size = store.size(path)
    return sum(store.sizes(path, recursive=True).values()) if size is None else size
