"""Removes results, and everything derived from them."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import polars as pl

from ray_eval.core.errors import InputError, suggest
from ray_eval.store import layout
from ray_eval.store.index import indexed_results, note_change
from ray_eval.store.layout import StorePath
from ray_eval.store.leases import deleting
from ray_eval.store.origins import list_of_files
from ray_eval.store.records import Result
from ray_eval.store.references import StoredHead
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.schemas import COMPARISON_TABLES
from ray_eval.store.store import Store
from ray_eval.store.suites import delete_suite, stored_suites
from ray_eval.store.sums import released
from ray_eval.store.views import WHOLE_ID

_SHORTEST_ID = 6
_IDS_IN = {"changes": ("evaluation_id", "reference_id"), "outcomes": ("evaluation_id",)}


@dataclass(frozen=True)
class Forgotten:
    results: list[Result]
    renamed: set[str]
    """The ids among them that lose a name, and stay under another."""
    comparisons: int
    changes: int
    size: int
    """In bytes."""


def forget(store: Store, which: str, dry_run: bool) -> Forgotten:
    with nullcontext() if dry_run else deleting(store):
        return _forget(store, which, dry_run)


def forget_suite(store: Store, name: str, dry_run: bool) -> bool:
    """Removes a suite but not its members' results. Returns False if the name is no suite's."""
    is_suite = any(suite.name == name for suite in stored_suites(store))
    if not is_suite or name in indexed_results(store)["model"]:
        return False
    if not dry_run:
        with deleting(store):
            changes = scan(store, "changes").filter(suite=name)
            verdicts = scan(store, "outcomes").filter(outcome="combined", corpus=name)
            ids = [changes.select(id=column) for column in ("evaluation_id", "reference_id")]
            with naming_damage(store):
                scores = set(pl.concat([*ids, verdicts.select(id="evaluation_id")]).collect()["id"])
            for table in _IDS_IN:
                _drop_rows(store, table, scores, dry_run)
            delete_suite(store, name)
    return True


def _forget(store: Store, which: str, dry_run: bool) -> Forgotten:
    """A result's row goes last, so that a command that was cut off can be given again."""
    stored = indexed_results(store)
    every = store.comparisons()
    # A server that only generates has comparisons and no result, and so may its reference.
    named = [
        one for one in every if not one.has_results and which in (one.candidate, one.reference)
    ]
    is_chosen = pl.col("model") == which if named else _chosen(stored, which)
    results = Result.from_frame(stored.filter(is_chosen))
    others = stored.filter(~is_chosen)
    chosen_ids = {result.evaluation_id for result in results}
    ids = chosen_ids - set(others["evaluation_id"])
    whole_ids = {result.whole_id for result in results} - set(others.select(WHOLE_ID).to_series())
    ids |= {one.evaluation_id for one in named}
    comparisons = [
        one.comparison_id for one in every if ids & {one.evaluation_id, one.reference_id}
    ]

    paths = [layout.table(name, key) for key in comparisons for name in reversed(COMPARISON_TABLES)]
    paths += _named_after(store, layout.SHARDS, {*ids, *comparisons})
    for model in store.entries(layout.cache("references")):
        paths += StoredHead(store, model).paths_of(whole_ids)
    paths += released(store, layout.sums(by_token=False), ids)
    paths += released(store, layout.sums(by_token=True), ids)
    paths += _texts_of(store, results, set(others["corpus_source"]))
    paths += _origins_of(results, others)
    paths.append(layout.REPORT)  # it quotes their text
    paths += [layout.table(name, key) for name in store.result_tables() for key in ids]
    paths += [
        layout.row_file("results", one.evaluation_id, [one.model, one.corpus]) for one in results
    ]
    size = sum(store.each(lambda path: _size(store, path), paths))

    ids |= _suite_scores_of(store, results)
    changes = _drop_rows(store, "changes", ids, dry_run)
    _drop_rows(store, "outcomes", ids, dry_run)
    if not dry_run:
        for path in *paths, *(layout.table("results", key) for key in ids):
            store.delete(path)
        indexed_results(store)  # so that the index holds no copy either
        note_change(store)
    return Forgotten(results, chosen_ids - ids, len(comparisons), changes, size)


def _chosen(stored: pl.DataFrame, which: str) -> pl.Expr:
    if which in stored["model"]:
        return pl.col("model") == which
    ids = sorted({key for key in stored["evaluation_id"] if key.startswith(which)})
    if len(which) < _SHORTEST_ID or not ids:  # a slip of the hand must not match an id
        if ids:
            cure = f"Give {_SHORTEST_ID} characters of an id or more."
        else:
            cure = suggest(which, set(stored["model"])) if len(stored) else "It is empty."
        raise InputError(f"The store has no evaluation or model {which!r}. {cure}")
    if len(ids) > 1:
        raise InputError(f"Several ids begin with {which}: {', '.join(ids)}. Give one.")
    return pl.col("evaluation_id").is_in(ids)


def _suite_scores_of(store: Store, results: list[Result]) -> set[str]:
    """Returns the ids under which `changes` has these models' scores on suites of these corpora."""
    members = scan(store, "suite_members").select("suite", "corpus")
    if members.collect().is_empty():
        return set()
    names = Result.to_frame(results).lazy().select("model", "corpus").join(members, "corpus")
    changes = scan(store, "changes")
    sides = pl.concat(
        changes.select("suite", model=name, id=key)
        for name, key in (("model", "evaluation_id"), ("reference", "reference_id"))
    )
    with naming_damage(store):
        return set(sides.join(names, ["model", "suite"], "semi").collect()["id"])


def _drop_rows(store: Store, table: str, ids: set[str], dry_run: bool) -> int:
    """Drops them from a table that has a file for each run, and returns how many."""

    def drop(key: str) -> int:
        found = store.read_parquet(layout.table_file(table, key))
        if found is None:
            return 0
        names_one = pl.any_horizontal(pl.col(_IDS_IN[table]).is_in(ids).fill_null(False))
        kept = pl.DataFrame(found).filter(~names_one)  # in the format that it has
        if len(kept) < len(found) and not dry_run:
            store.write_parquet(layout.table_file(table, key), kept.to_arrow())
        return len(found) - len(kept)

    return sum(store.each(drop, store.keys(table)))


def _texts_of(store: Store, results: list[Result], still_used: set[str]) -> list[StorePath]:
    """Returns the files of the corpora that were given in Python, wherever the store was then."""
    folder = layout.cache("texts")

    def names(sources: Iterable[str]) -> set[str]:
        return {source.rpartition(f"/{folder}/")[2] for source in sources}

    unused = names(result.corpus_source for result in results) - names(still_used)
    return [layout.inside(folder, name) for name in store.entries(folder) if name in unused]


def _origins_of(results: list[Result], others: pl.DataFrame) -> list[StorePath]:
    """Returns the records and the lists of files that no other result needs."""
    records = {one.records_id for one in results} - set(others["records_id"])
    corpora = {(one.corpus_fingerprint, one.corpus) for one in results}
    corpora -= set(others.select("corpus_fingerprint", "corpus").rows())
    folders = [layout.table("records", key) for key in records if key]
    return folders + [list_of_files(*corpus) for corpus in corpora]


def _named_after(store: Store, folder: StorePath, ids: set[str]) -> list[StorePath]:
    names = [name for name in store.entries(folder) if name.startswith(tuple(ids))]
    return [layout.inside(folder, name) for name in names]


def _size(store: Store, path: StorePath) -> int:
    size = store.size(path)
    return sum(store.sizes(path, recursive=True).values()) if size is None else size
