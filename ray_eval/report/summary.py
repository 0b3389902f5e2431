"""Writes a run's summary, for Markdown and the webhook."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_eval.analysis.verdicts import NOT_COMPARED, UNDECIDED
from ray_eval.report.blocks import (
    Block,
    Finding,
    Heading,
    Opening,
    Remark,
    Table,
    quote,
    shortened,
    table,
    without_empty_columns,
)
from ray_eval.report.formats import interval, percent, plural
from ray_eval.report.labels import marked
from ray_eval.store.records import Outcome, Result, Run

NOTHING_NEW = "Nothing new was scored."

_MOST_FINDINGS = 10  # of each kind


class Findings(NamedTuple):
    opening: Opening | None = None
    regressions: Sequence[Finding] = ()
    gates: Sequence[Finding] = ()
    leaderboards: Sequence[Finding] = ()


def summary_report(
    run: Run,
    findings: Findings,
    outcomes: Sequence[Outcome],
    results: Sequence[Result],
    warnings: Sequence[str],
) -> Iterator[Block]:
    """Gives the answer, and then what regressed, what failed, what waits and what is new."""
    leaderboards = list(findings.leaderboards)
    opening = findings.opening
    is_quiet_night = not run.scored and any(result.step is not None for result in results)
    if not opening and leaderboards and not is_quiet_night:
        first = leaderboards.pop(0)
        opening = Opening(first.sentences, figure=next(map(shortened, first.figures), None))
    opening = opening or Opening([NOTHING_NEW])
    if run.job:  # one channel may hear from several jobs
        answer, *rest = opening.sentences
        opening = replace(opening, sentences=[f"{quote(run.job)}: {answer}", *rest])
    yield opening
    yield Remark(f"{run.started_at:%Y-%m-%d %H:%M} UTC. {counts(run)}")
    if warnings:
        yield shortened(table(["warning"], [[warning] for warning in warnings]))
    yield from first_findings(findings.regressions, "regression")
    yield from first_findings(findings.gates, "verdict")
    yield from _reasons(
        "Not decided", [one for one in outcomes if one.verdict in (NOT_COMPARED, UNDECIDED)]
    )
    yield from _reasons("Failed", [one for one in outcomes if one.outcome == "failed"])
    yield from _reasons(
        "Left for the next run", [one for one in outcomes if one.outcome == "waiting"]
    )
    new = new_results(results, outcomes)
    if new:
        yield Heading("New results")
        yield shortened(_scores(new, outcomes))
    if leaderboards:
        yield Heading("Leaderboards")
        yield from leaderboards


def new_results(results: Sequence[Result], outcomes: Sequence[Outcome]) -> list[Result]:
    """Returns those that the run scored, or compared for the first time."""
    new = {names_of_result(one) for one in outcomes if one.outcome == "scored" or one.verdict}
    return [result for result in results if names_of_result(result) in new]


def names_of_result(one: Result | Outcome) -> tuple[str | None, ...]:
    return one.evaluation_id, one.model, one.corpus


def _reasons(title: str, outcomes: Sequence[Outcome]) -> Iterator[Block]:
    rows = dict.fromkeys((one.model, one.corpus or "", one.reason or "") for one in outcomes)
    if rows:
        yield Heading(title)
        reasons = table(["model", "corpus", "why"], rows, names=3, folding=(0, 1, 2))
        yield shortened(without_empty_columns(reasons))


def first_findings(findings: Sequence[Finding], noun: str) -> Iterator[Block]:
    yield from findings[:_MOST_FINDINGS]
    rest = len(findings) - _MOST_FINDINGS
    if rest > 0:
        yield Remark(f"And {plural(rest, f'more {noun}')}. See `ray-eval report`.")


def counts(run: Run) -> str:
    """Says how much the run did."""
    sentences = [
        f"Results: {run.scored or 0:,} scored, {run.reused or 0:,} reused, "
        f"{run.failed or 0:,} failed, {run.waiting or 0:,} waiting."
    ]
    if run.compared:
        sentences.append(f"{plural(run.compared, 'comparison')} with earlier results.")
    if run.tokens_per_second:
        sentences.append(
            f"{run.tokens:,} tokens at {run.tokens_per_second:,.0f} a second, in "
            f"{run.worker_hours:.3g} worker hours."
        )
    if run.tokens_reused:
        sentences.append(f"{run.tokens_reused:,} tokens reused.")
    return " ".join(sentences)


def _scores(results: Sequence[Result], outcomes: Sequence[Outcome]) -> Table:
    verdicts = {names_of_result(one): one.verdict for one in outcomes}
    headers = ["model", "corpus", "protocol", "against earlier", "bits/byte", "95% interval"]
    has_tasks = any(result.is_task for result in results)
    if has_tasks:
        headers.append("accuracy")
    rows = []
    for result in results:
        verdict = verdicts.get(names_of_result(result)) or "–"
        row = [marked(result), result.corpus, result.protocol_label, verdict]
        row += interval(result.bpb, 4)
        if has_tasks:
            row.append(percent(result.answers.acc.value))
        rows.append(row)
    return table(headers, rows, names=4)
