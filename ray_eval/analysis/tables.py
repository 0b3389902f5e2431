"""Gives a store's tables and views as polars LazyFrames."""

import os

import polars as pl

from ray_eval.analysis.document_scores import document_scores
from ray_eval.analysis.held_out import without_overlaps
from ray_eval.analysis.standings import suite_boards, suites_view
from ray_eval.core.errors import visible
from ray_eval.corpus.pretokenized import token_bytes
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.recipes import with_recipes
from ray_eval.store.records import ViewedResult
from ray_eval.store.scanning import scan
from ray_eval.store.schemas import RESULTS_VIEW, SCHEMAS, WITHOUT_OVERLAPS
from ray_eval.store.store import Store
from ray_eval.store.suites import stored_suites

VIEWS = (
    "leaderboard",
    "latest",
    "history",
    "suites",
    "without_overlaps",
    "token_texts",
    "document_scores",
)


class Tables:
    """Reads each table's files as they are when it is asked for. See docs/tables.md."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __repr__(self) -> str:
        return f"<the tables {', '.join(table_names(self._store))} in {self._store.root}>"

    def __getattr__(self, name: str) -> pl.LazyFrame:
        """Returns a table that an added measure has declared."""
        if name.startswith("_") or name not in self._store.declared_tables():
            raise AttributeError(f"The store has no table {name!r}.")
        return scan(self._store, name)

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
    def metrics(self) -> pl.LazyFrame:
        return scan(self._store, "metrics")

    @property
    def question_metrics(self) -> pl.LazyFrame:
        return scan(self._store, "question_metrics")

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
    def generated_tokens(self) -> pl.LazyFrame:
        return scan(self._store, "generated_tokens")

    @property
    def template_checks(self) -> pl.LazyFrame:
        return scan(self._store, "template_checks")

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
    def suite_members(self) -> pl.LazyFrame:
        return scan(self._store, "suite_members")

    @property
    def overlaps(self) -> pl.LazyFrame:
        return scan(self._store, "overlaps")

    @property
    def records(self) -> pl.LazyFrame:
        return scan(self._store, "records")

    @property
    def corpus_files(self) -> pl.LazyFrame:
        return scan(self._store, "corpus_files")

    @property
    def leaderboard(self) -> pl.LazyFrame:
        """Ranks the latest results by bits per byte. Those that are tied share a rank."""
        return views.leaderboard(self._index()).lazy()

    @property
    def latest(self) -> pl.LazyFrame:
        """Returns the result of the weights that each model's name now stands for."""
        return views.latest(self._index()).select(*RESULTS_VIEW).lazy()

    @property
    def history(self) -> pl.LazyFrame:
        """Returns every result, by series, corpus and step."""
        return views.history(self._index()).lazy()

    @property
    def suites(self) -> pl.LazyFrame:
        """Ranks the models on each suite. One that lacks a member has no score."""
        return suites_view(suite_boards(self._index(), stored_suites(self._store))).lazy()

    @property
    def without_overlaps(self) -> pl.LazyFrame:
        """Returns each result beside its measures without the documents that `overlap` flagged."""
        results = ViewedResult.from_frame(indexed_results(self._store))
        rows = [held_out.to_row() for held_out in without_overlaps(self._store, results)]
        return pl.DataFrame(rows, WITHOUT_OVERLAPS).lazy()

    @property
    def token_texts(self) -> pl.LazyFrame:
        """Returns `tokens`, with the names of the model and corpus, and each token's text."""
        # A result that has several names goes by its last, so that no token counts twice.
        results = indexed_results(self._store).filter("has_tokens")
        results = results.unique("evaluation_id", keep="last")
        names = results.select("evaluation_id", "model", "corpus", "tokenizer_fingerprint")
        texts = vocabularies(set(results["tokenizer_fingerprint"]), self._store)
        return (
            self.tokens.join(names.lazy(), "evaluation_id", maintain_order="left")
            .join(texts, ["tokenizer_fingerprint", "token_id"], "left", maintain_order="left")
            .drop("tokenizer_fingerprint")
        )

    @property
    def document_scores(self) -> pl.LazyFrame:
        """Returns each record of each result in `latest`, with its file and row, scored or not."""
        return document_scores(self._store, views.latest(self._index()))

    def _index(self) -> pl.DataFrame:
        return with_recipes(indexed_results(self._store))


def table_names(store: Store) -> list[str]:
    return [*SCHEMAS, *store.declared_tables(), *VIEWS]


def open(out: str | os.PathLike[str] = DEFAULT_OUT) -> Tables:
    """Opens the store in a folder or at a URL."""
    return Tables(open_store(os.fspath(out)))


def vocabularies(fingerprints: set[str], store: Store) -> pl.LazyFrame:
    """Lists each token's text. Bytes that are only part of a character are written as escapes."""
    rows = []
    for fingerprint in fingerprints:
        tokenizer = store.tokenizer(fingerprint)
        for token_id, raw in enumerate(token_bytes(tokenizer).by_id):
            text = raw.decode(errors="backslashreplace") or tokenizer.decode([token_id])
            rows.append((fingerprint, token_id, text, visible(text)))
    columns = {"tokenizer_fingerprint": str, "token_id": int, "text": str, "token": str}
    return pl.LazyFrame(rows, columns, orient="row")
