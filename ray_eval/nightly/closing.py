"""The end of a run: results get their names, are compared with earlier ones, and are told of."""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from ray_eval.errors import InputError, suggest
from ray_eval.evaluation import Evaluation
from ray_eval.job import Job
from ray_eval.models.fleet import Absent
from ray_eval.nightly import webhook
from ray_eval.nightly.changes import Changes
from ray_eval.nightly.journal import Journal
from ray_eval.nightly.lineage import Lineage, doubts_about_series
from ray_eval.progress import Progress
from ray_eval.report.blocks import as_markdown, as_text
from ray_eval.report.nights import night_report, worst_of_each
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row, Store


def check_baselines(
    job: Job, evaluations: list[Evaluation], absent: list[Absent], store: Store
) -> None:
    wanted = {model.baseline or job.watch.baseline or "" for model in job.models} - {""}
    known = {e.checkpoint.name for e in evaluations} | {one.model for one in absent}
    if wanted - known:
        stored = indexed_results(store)
        known |= set(stored["model"])
        for name in sorted(wanted - known - set(stored["evaluation_id"])):
            raise InputError(
                f"The baseline {name!r} is neither in the job nor stored. {suggest(name, known)}"
            )


def list_results(finished: list[Evaluation], store: Store) -> tuple[list[Row], pl.DataFrame]:
    """Their rows of `results`, and the index with those in it."""
    results = store.each(lambda e: store.list_under(e.id, e.names()), finished)
    stored, ours = indexed_results(store), {(_slot(row), row["evaluation_id"]) for row in results}
    current = views.latest(stored).select(*views.SLOT, "evaluation_id").iter_rows(named=True)
    taken = {_slot(row) for row in current if (_slot(row), row["evaluation_id"]) not in ours}
    # A name that has gone back to earlier weights.
    returned = [number for number, row in enumerate(results) if _slot(row) in taken]
    for number in returned:
        results[number] = store.list_again(results[number])
    return results, indexed_results(store) if returned else stored


def _slot(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in views.SLOT)


def _shared_names(results: list[Row]) -> Iterator[str]:
    for (model, corpus, *_), count in Counter(map(_slot, results)).items():
        if count > 1:
            yield (
                f"{count} results of the job are called {model} on {corpus}, and leaderboards "
                "show only one. Give each model and corpus a 'name' of its own."
            )


def close(
    job: Job,
    finished: list[tuple[Evaluation, Row]],
    stored: pl.DataFrame,
    status: str,
    journal: Journal,
    store: Store,
    progress: Progress,
) -> tuple[list[Row], str]:
    """Returns the regressions, and the summary as Markdown."""
    progress.status("Comparing with earlier results")
    results = [row for _, row in finished]
    changes = Changes(store, Lineage(stored, results))
    pinned = [(row, e.checkpoint.given.baseline or job.watch.baseline) for e, row in finished]
    compared = changes.find(pinned, job.watch.min_change)
    doubts = *_shared_names(results), *doubts_about_series(results)
    warnings = list(dict.fromkeys([*doubts, *changes.warnings]))
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    found = worst_of_each(compared)
    status = "regressed" if found and status == "ok" else status
    journal.close(status, compared=len(compared), regressions=len(found))

    blocks = list(night_report(journal.row, journal.outcomes, compared, results, warnings))
    store.write_summary(journal.id, markdown := as_markdown(blocks))
    if job.watch.webhook_env:
        fault = webhook.post(job.watch.webhook_env, as_text(blocks))
        journal.row["webhook"] = fault or "posted"
        if fault:
            progress.note(f"Warning: the summary was not posted: {fault}. Every result is stored.")
    # Last, so that a night that dies before it has told, tells again.
    changes.keep(compared, journal.id)
    return found, markdown
