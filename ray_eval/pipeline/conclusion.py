"""The end of a run: results get their names and verdicts, are compared, and are told of."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from ray_eval.analysis.gate import judge_pairs
from ray_eval.analysis.lineage import Lineage, doubts_about_series
from ray_eval.analysis.regressions import Changes
from ray_eval.core.progress import Progress
from ray_eval.models.fleet import Absent
from ray_eval.report import webhook
from ray_eval.report.blocks import as_markdown, as_text
from ray_eval.report.summary import summary_report, worst_of_each
from ray_eval.report.warnings import doubts_about, warnings_about
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.publish import publish
from ray_eval.steps.run_record import RunRecord
from ray_eval.store.store import Row, Store
from ray_eval.store.views import slot_of


@dataclass(frozen=True)
class Conclusion:
    results: list[Row]
    comparisons: list[Row]
    failures: str
    regressions: list[Row] = field(default_factory=list)
    summary: str = ""
    """As Markdown."""


def conclude(
    job: Job,
    evaluations: list[Evaluation],
    absent: list[Absent],
    outcomes: Outcomes,
    record: RunRecord,
    store: Store,
    progress: Progress,
) -> Conclusion:
    record.add(evaluations, outcomes)
    broken = (f"{one.model} failed: {one.reason}" for one in absent if one.outcome == "failed")
    failures = "\n".join([*broken, *outcomes.messages])
    results, index = publish(finished := outcomes.finished(evaluations), store)
    record.count_reused(results)
    for warning in warnings_about(results):
        progress.note(warning)
    comparisons = judge_pairs(job.gate, outcomes.compared, store, not failures) if job.gate else []
    is_gated = any(row["verdict"] not in ("pass", None) for row in comparisons)
    status = "failed" if failures else "gated" if is_gated else "ok"
    baselines = [e.checkpoint.given.baseline or job.watch.baseline for e in finished]
    pinned = list(zip(results, baselines, strict=True))
    told = _compare_and_tell(job, pinned, index, status, record, store, progress)
    return Conclusion(results, comparisons, failures, *told)


def _compare_and_tell(
    job: Job,
    pinned: list[tuple[Row, str | None]],
    index: pl.DataFrame,
    status: str,
    record: RunRecord,
    store: Store,
    progress: Progress,
) -> tuple[list[Row], str]:
    """Returns the regressions, and the summary as Markdown."""
    progress.status("Comparing with earlier results")
    results = [row for row, _ in pinned]
    changes = Changes(store, Lineage(index, results))
    compared = changes.find(pinned, job.watch.min_change)
    doubts = *_shared_names(results), *doubts_about_series(results)
    warnings = list(dict.fromkeys([*doubts, *changes.warnings]))
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    warnings += (f"{r['model']} on {r['corpus']}: {d}" for r in results for d in doubts_about(r))
    found = worst_of_each(compared)
    status = "regressed" if found and status == "ok" else status
    record.close(status, compared=len(compared), regressions=len(found))

    blocks = list(summary_report(record.row, record.outcomes, compared, results, warnings))
    store.write_summary(record.id, markdown := as_markdown(blocks))
    if job.watch.webhook_env:
        fault = webhook.post(job.watch.webhook_env, as_text(blocks))
        record.row["webhook"] = fault or "posted"
        if fault:
            progress.note(f"Warning: the summary was not posted: {fault}. Every result is stored.")
    # Last, so that a night that dies before it has told, tells again.
    changes.keep(compared, record.id)
    return found, markdown


def _shared_names(results: list[Row]) -> Iterator[str]:
    for (model, corpus, *_), count in Counter(map(slot_of, results)).items():
        if count > 1:
            yield (
                f"{count} results of the job are called {model} on {corpus}, and leaderboards "
                "show only one. Give each model and corpus a 'name' of its own."
            )
