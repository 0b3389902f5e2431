"""Reports a run in the terminal: what needs action and what is new, in one screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_eval.analysis.verdicts import FIRST, REGRESSED, WORST_FIRST
from ray_eval.core.groups import grouped
from ray_eval.report.blocks import (
    Block,
    Finding,
    Heading,
    Opening,
    Remark,
    quote,
    shortened,
    table,
)
from ray_eval.report.formats import listed, noted, plural, score_text, short
from ray_eval.report.labels import marks_of
from ray_eval.report.results import brief_report
from ray_eval.report.summary import NOTHING_NEW, Findings, names_of_result, new_results
from ray_eval.report.warnings import outdated_notes
from ray_eval.store.identity import scorer_of
from ray_eval.store.records import Outcome, Result

_MOST_RESULTS = 12  # that each get a row
_MOST_MODELS = 8
_MOST_CORPORA = 6
_MOST_FINDINGS = 3


def fits_in_tables(
    findings: Findings, results: Sequence[Result], outcomes: Sequence[Outcome]
) -> bool:
    """Says whether a job is so small that all its results can be shown beside its news."""
    if len(results) > _MOST_RESULTS:
        return False
    new = new_results(results, outcomes)
    has_old_steps = any(one.step is not None and one not in new for one in results)
    return not (has_old_steps and (new or findings.opening))


def small_run_report(findings: Findings, results: Sequence[Result]) -> Iterator[Block]:
    yield from filter(None, [findings.opening])
    yield from _leaders(findings)
    yield from brief_report(results)


def large_run_report(
    findings: Findings, results: Sequence[Result], outcomes: Sequence[Outcome]
) -> Iterator[Block]:
    new = new_results(results, outcomes)
    if findings.opening or not new:
        yield findings.opening or Opening([NOTHING_NEW])
    for finding in _leaders(findings)[: 1 if findings.opening else _MOST_FINDINGS]:
        narrow = [one for one in finding.figures if len(one.headers) <= 2 * _MOST_CORPORA]
        yield replace(finding, figures=narrow)
    if new:
        yield from _table_of_models(new, outcomes)
    yield from map(Remark, outdated_notes(results))


def _leaders(findings: Findings) -> Sequence[Finding]:
    """Returns none beside an alarm, where they would be taken for the answer."""
    is_alarm = findings.opening and findings.opening.tone == "fail"
    return () if is_alarm else findings.leaderboards


def _table_of_models(results: Sequence[Result], outcomes: Sequence[Outcome]) -> Iterator[Block]:
    """Gives each model one row, those that regressed and the newest steps first."""
    verdicts = {names_of_result(one): one.verdict or FIRST for one in outcomes}
    models = grouped(results, lambda one: (one.model, scorer_of(one)))
    swept = {
        own[0].corpus
        for of_model in models
        for own in grouped(of_model, lambda one: one.corpus)
        if len(own) > 1
    }

    def column_of(result: Result) -> str:
        return noted(result.corpus, result.protocol_label if result.corpus in swept else "")

    def worst(own: Sequence[Result]) -> str:
        return min((verdicts[names_of_result(result)] for result in own), key=WORST_FIRST.index)

    columns = list(dict.fromkeys(map(column_of, results)))
    shown = columns[:_MOST_CORPORA]
    has_verdicts = any(verdicts[names_of_result(result)] != FIRST for result in results)
    rows = []
    for own in sorted(models, key=lambda own: (worst(own) != REGRESSED, -(own[0].step or 0))):
        scores = {column_of(result): _score(result) for result in own}
        verdict = [worst(own)] if has_verdicts else []
        rows.append([own[0].model, *verdict, *(scores.get(column, "–") for column in shown)])
    names = ["model", "verdict"] if has_verdicts else ["model"]
    headers = [*names, *(quote(short(column)) for column in shown)]

    units = dict.fromkeys("accuracy" if one.is_task else "bits per byte" for one in results)
    rest = len(columns) - len(shown)
    more = f"{plural(rest, 'more column')} left out" if rest else ""
    yield Heading(noted("New results", listed(" or ".join(units), more)))
    yield shortened(table(headers, rows, names=len(names)), _MOST_MODELS)


def _score(result: Result) -> str:
    value = result.answers.acc.value if result.is_task else result.bpb.value
    return noted(score_text(value, result.is_task), marks_of(result))
