"""Ends a run: names its results, judges its gate, finds regressions and writes the summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from ray_eval.analysis.gate import judge_pairs, weight_size
from ray_eval.analysis.regressions import ChangeFinder, by_result, worst_regressions
from ray_eval.analysis.reviews import changes_in
from ray_eval.analysis.scores import complete_scores
from ray_eval.core.progress import Progress
from ray_eval.models.fleet import Absent
from ray_eval.report.drawing import as_markdown, as_text
from ray_eval.report.formats import noted
from ray_eval.report.gates import gate_opening
from ray_eval.report.headlines import findings_on
from ray_eval.report.openings import opening_of
from ray_eval.report.regressions import regression_finding
from ray_eval.report.sizes import choice_finding
from ray_eval.report.stored.last_runs import earlier_regressions
from ray_eval.report.summary import Findings, summary_report
from ray_eval.report.verdicts import gate_finding
from ray_eval.report.warnings import (
    contexts_asked,
    doubts_about,
    warnings_about,
    warnings_about_names,
)
from ray_eval.report.webhook import post
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.publish import publish
from ray_eval.steps.run_record import RunRecord
from ray_eval.store.index import outdate
from ray_eval.store.records import Change, Comparison, Outcome, Result, UnscoredCandidate
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite, write_suites


@dataclass(frozen=True)
class Conclusion:
    results: list[Result]
    comparisons: list[Comparison]
    failures: str
    regressions: list[Change] = field(default_factory=list)
    summary: str = ""  # as Markdown
    findings: Findings = field(default_factory=Findings)
    index: pl.DataFrame = field(default_factory=pl.DataFrame)  # what its results were compared with
    outcomes: list[Outcome] = field(default_factory=list)


def conclude(
    job: Job,
    evaluations: list[Evaluation],
    absent: list[Absent],
    outcomes: Outcomes,
    record: RunRecord,
    store: Store,
    progress: Progress,
    known: pl.DataFrame | None = None,
    carried: Sequence[Change] = (),
    suites: Sequence[ResolvedSuite] = (),
) -> Conclusion:
    """A caller with only new results may give the `known` rows of the index that they need.

    `carried` are the regressions of earlier attempts at the same launch, which count as this run's.
    """
    record.add(evaluations, outcomes)
    broken = [f"{one.model} failed: {one.reason}" for one in absent if one.outcome == "failed"]
    failures = "\n".join([*broken, *outcomes.messages])
    finished = outcomes.finished(evaluations)
    fixes = [fix for evaluation in finished for fix in evaluation.fixes]
    outdate(store, fixes, spared=[evaluation.id for evaluation in finished])
    results, index = publish(finished, store, known)
    write_suites(store, suites if results else ())
    record.count_reused(results)
    for warning in warnings_about(results, contexts_asked(job)):
        progress.note(warning)
    comparisons: list[Comparison] = []
    gate = None
    if job.gate:
        comparisons = judge_pairs(job.gate, outcomes.compared, store, record.id, not failures)
        judged = sum(not one.is_noise_floor for one in comparisons)
        groups = {(one.corpus.name, one.corpus.fingerprint, one.windowing) for one in evaluations}
        unscored = _unscored(outcomes)
        record.run = replace(record.run, judged=judged, gate_groups=len(groups), unscored=unscored)
        choice = choice_finding(comparisons, unscored, len(groups), contexts_asked(job))
        gate = gate_opening(comparisons, record.run, choice, store)

    progress.status("Comparing with earlier results")
    finder = ChangeFinder(store, index, run_ids=None if known is None else [])
    min_change = job.watch.min_change
    baselines = baselines_of(finished, job)
    reviews = finder.review(results, baselines, min_change, suites=suites)
    retried = {change.evaluation_id for change in carried}
    new = outcomes.scored | retried
    new |= {
        score.id
        for score in complete_scores(results, suites)
        if any(result.evaluation_id in new for result in score.results)
    }
    for review in reviews:
        key = review.result.evaluation_id
        verdict = finder.verdict(review, key in new, key in retried)
        if verdict:
            record.judge(review.result, verdict.name, verdict.reason)
    changes = changes_in(reviews)
    regressions = worst_regressions([*changes, *carried])
    warnings = list(dict.fromkeys([*warnings_about_names(results), *finder.warnings]))
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    for result in results:
        warnings += [f"{result.model} on {result.corpus}: {one}" for one in doubts_about(result)]
    record.close(_status(failures, comparisons, regressions))
    record.run = replace(record.run, compared=len(changes), regressions=len(regressions))

    references = _references(regressions, index)
    regressed = by_result(regressions)
    # The training loop's evaluator has only its newest step, which this run has just judged.
    models = {result.model for result in results} - set(baselines)
    earlier = [] if known is not None else earlier_regressions(models, store)
    findings = Findings(
        opening_of(record.run, record.outcomes, regressed, gate, earlier),
        [regression_finding(group, len(changes), references) for group in regressed],
        [gate_finding(one, {}, store) for one in comparisons if not one.is_noise_floor],
        [] if job.gate else findings_on(results, index, suites, min_change, store),
    )
    blocks = list(summary_report(record.run, findings, record.outcomes, results, warnings))
    summary = as_markdown(blocks)
    store.write_summary(record.id, summary)
    if job.watch.webhook_env:
        _post(job.watch.webhook_env, as_text(blocks), record, progress)
    # This comes last, so that a run that dies before it has reported a regression finds it again.
    finder.save(changes, record.id)
    return Conclusion(
        results, comparisons, failures, regressions, summary, findings, index, record.outcomes
    )


def baselines_of(evaluations: list[Evaluation], job: Job) -> list[str | None]:
    return [one.checkpoint.given.baseline or job.watch.baseline for one in evaluations]


def _unscored(outcomes: Outcomes) -> tuple[UnscoredCandidate, ...]:
    """Returns the candidates that have no comparison at all. Namesakes get their numbers."""
    pairs = [pair for pair in (*outcomes.compared, *outcomes.uncompared) if not pair.is_noise_floor]
    checkpoints = {pair.number: pair.candidate.checkpoint for pair in pairs}
    names = Counter(one.name for one in checkpoints.values())
    compared = {pair.number for pair in outcomes.compared}
    return tuple(
        UnscoredCandidate(
            candidate=noted(one.name, f"candidate {number}" if names[one.name] > 1 else ""),
            size=weight_size(one),
        )
        for number, one in checkpoints.items()
        if number not in compared
    )


def _references(regressions: list[Change], index: pl.DataFrame) -> dict[str, Result]:
    ids = [change.reference_id for change in regressions]
    references = Result.from_frame(index.filter(pl.col("evaluation_id").is_in(ids)))
    return {reference.evaluation_id: reference for reference in references}


def _status(failures: str, comparisons: list[Comparison], regressions: list[Change]) -> str:
    if failures:
        return "failed"
    if any(comparison.verdict not in ("pass", None) for comparison in comparisons):
        return "gated"
    return "regressed" if regressions else "ok"


def _post(variable: str, text: str, record: RunRecord, progress: Progress) -> None:
    fault = post(variable, text)
    record.run = replace(record.run, webhook=fault or "posted")
    if fault:
        progress.note(f"Warning: the summary was not posted: {fault}. Every result is stored.")
