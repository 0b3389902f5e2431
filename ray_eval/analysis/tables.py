"""A store's tables as polars LazyFrames."""

import os

import polars as pl

from ray_eval.analysis.held_out import without_overlaps
from ray_eval.analysis.token_texts import token_texts
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.scanning import scan
from ray_eval.store.schemas import RESULTS_VIEW, SCHEMAS
from ray_eval.store.store import Store

VIEWS = ("leaderboard", "latest", "history", "without_overlaps", "token_texts")


class Tables:
    """Each table, with the files that it has when it is asked for. See docs/tables.md."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __repr__(self) -> str:
        return f"<the tables {', '.join([*SCHEMAS, *VIEWS])} in {self._store.root}>"

    @property
    def results(self) -> pl.LazyFrame:
        return scan(self._store, "results")

    @property
    def domains(self) -> pl.LazyFrame:
        return scan(self._store, "domains")

    @property
    def documents(self) -> pl.LazyFrame:
        return scan(self._store, "documents")

    @property
    def spans(self) -> pl.LazyFrame:
        return scan(self._store, "spans")

    @property
    def samples(self) -> pl.LazyFrame:
        return scan(self._store, "samples")

    @property
    def sample_groups(self) -> pl.LazyFrame:
        return scan(self._store, "sample_groups")

    @property
    def positions(self) -> pl.LazyFrame:
        return scan(self._store, "positions")

    @property
    def histogram(self) -> pl.LazyFrame:
        return scan(self._store, "histogram")

    @property
    def tokens(self) -> pl.LazyFrame:
        return scan(self._store, "tokens")

    @property
    def tasks(self) -> pl.LazyFrame:
        return scan(self._store, "tasks")

    @property
    def task_domains(self) -> pl.LazyFrame:
        return scan(self._store, "task_domains")

    @property
    def choices(self) -> pl.LazyFrame:
        return scan(self._store, "choices")

    @property
    def baselines(self) -> pl.LazyFrame:
        return scan(self._store, "baselines")

    @property
    def temperatures(self) -> pl.LazyFrame:
        return scan(self._store, "temperatures")

    @property
    def costliest_tokens(self) -> pl.LazyFrame:
        return scan(self._store, "costliest_tokens")

    @property
    def comparisons(self) -> pl.LazyFrame:
        return scan(self._store, "comparisons")

    @property
    def comparison_domains(self) -> pl.LazyFrame:
        return scan(self._store, "comparison_domains")

    @property
    def comparison_positions(self) -> pl.LazyFrame:
        return scan(self._store, "comparison_positions")

    @property
    def comparison_documents(self) -> pl.LazyFrame:
        return scan(self._store, "comparison_documents")

    @property
    def comparison_spans(self) -> pl.LazyFrame:
        return scan(self._store, "comparison_spans")

    @property
    def worst_tokens(self) -> pl.LazyFrame:
        return scan(self._store, "worst_tokens")

    @property
    def runs(self) -> pl.LazyFrame:
        return scan(self._store, "runs")

    @property
    def outcomes(self) -> pl.LazyFrame:
        return scan(self._store, "outcomes")

    @property
    def changes(self) -> pl.LazyFrame:
        return scan(self._store, "changes")

    @property
    def overlaps(self) -> pl.LazyFrame:
        return scan(self._store, "overlaps")

    @property
    def leaderboard(self) -> pl.LazyFrame:
        """The latest results by bits per byte. Those that cannot be told apart share a rank."""
        return views.leaderboard(indexed_results(self._store)).lazy()

    @property
    def latest(self) -> pl.LazyFrame:
        """The result of the weights that each model's name now stands for."""
        return views.latest(indexed_results(self._store)).select(*RESULTS_VIEW).lazy()

    @property
    def history(self) -> pl.LazyFrame:
        """Every result, by series, corpus and step."""
        return views.history(indexed_results(self._store)).lazy()

    @property
    def without_overlaps(self) -> pl.LazyFrame:
        """Each result beside what it comes to without the documents that `overlap` flagged."""
        results = indexed_results(self._store).iter_rows(named=True)
        return without_overlaps(self._store, results).lazy()

    @property
    def token_texts(self) -> pl.LazyFrame:
        """`tokens`, with the names of the model and corpus, and each token's text."""
        return token_texts(self._store)


def open(out: str | os.PathLike[str] = DEFAULT_OUT) -> Tables:
    """Opens the store in a folder or at a URL."""
    return Tables(open_store(os.fspath(out)))
