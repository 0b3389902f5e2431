"""Finds the comparisons that one run of a gate judged together.

Only those are weighed against each other. Others may have met other limits, or fewer corpora.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ray_eval.report.page.selection import Selection
from ray_eval.store.records import Comparison, Outcome, Run

Key = tuple[str | None, str, str | None]  # a result's id, and its names of the model and corpus


class GateRun(NamedTuple):
    run: Run
    comparisons: list[Comparison]
    unscored: list[str]  # the candidates that have no comparison


def gate_runs(selection: Selection) -> Iterator[GateRun]:
    """Yields the runs whose verdicts all still stand, the newest first."""
    judged = selection.tables.comparisons.filter(pl.col("verdict").is_not_null()).collect()
    if judged.is_empty():
        return
    comparisons = Comparison.from_frame(judged)
    outcomes = selection.tables.outcomes.collect()
    of_references = outcomes.filter(pl.col("evaluation_id").is_in(set(judged["reference_id"])))
    runs = selection.tables.runs.collect().join(of_references, "run_id", "semi")
    found = (
        _as_gate(run, Outcome.from_frame(outcomes.filter(run_id=run.run_id)), comparisons)
        for run in Run.from_frame(runs.sort("started_at", descending=True))
    )
    gates = [(gate, set(gate.comparisons)) for gate in found if gate]
    rejudged: set[Comparison] = set()
    for gate, own in gates:
        # A plain run of some of a gate's models or corpora looks like a gate that they all passed.
        if gate.run.status != "gated" and any(own < others for _, others in gates):
            continue
        # A later run overwrites the verdict on each pair that it shares with this one.
        if rejudged.isdisjoint(own) and _is_current(gate.comparisons, selection):
            yield gate
        rejudged |= own


def _as_gate(run: Run, outcomes: Sequence[Outcome], stored: Sequence[Comparison]) -> GateRun | None:
    """A comparison does not name its run. But a gate lists its reference, then its candidates."""
    listed = [one for one in outcomes if one.evaluation_id]
    finished: list[Key] = [
        (one.evaluation_id, one.model, one.corpus) for one in listed if one.outcome != "failed"
    ]
    reference = listed[0].model
    if any(one.model == reference and one.outcome == "failed" for one in listed):
        return None
    comparisons: list[Comparison] = []
    for key in dict.fromkeys(finished):
        if key in map(_candidate_of, comparisons):
            continue
        against = [one for one in stored if _reference_of(one) == key]
        own = [one for one in against if _candidate_of(one) in finished]
        if not own or key[1] != reference:
            return None
        comparisons += own
    if not (_have_same_limits(comparisons) and _could_end_so(run, comparisons)):
        return None
    compared = {reference, *(one.candidate for one in comparisons)}
    unscored = [one.model for one in outcomes if one.model not in compared]
    return GateRun(run, comparisons, list(dict.fromkeys(unscored)))


def _candidate_of(one: Comparison) -> Key:
    return one.evaluation_id, one.candidate, one.corpus


def _reference_of(one: Comparison) -> Key:
    return one.reference_id, one.reference, one.corpus


def _could_end_so(run: Run, comparisons: Sequence[Comparison]) -> bool:
    all_passed = all(one.verdict == "pass" for one in comparisons)
    return run.status in (("failed", "ok", "regressed") if all_passed else ("failed", "gated"))


def _have_same_limits(comparisons: Sequence[Comparison]) -> bool:
    checks = [check for one in comparisons for check in one.checks or ()]
    limits = {(check.domain, check.measure, check.limit) for check in checks}
    return len(limits) == len({(domain, measure) for domain, measure, _ in limits})


def _is_current(comparisons: Sequence[Comparison], selection: Selection) -> bool:
    """Says that no result is gone or outdated, and that no name stands for other weights now."""
    weights: set[tuple[str, str]] = set()
    for key, name, _ in {*map(_candidate_of, comparisons), *map(_reference_of, comparisons)}:
        result = selection.by_id.get(key or "")
        if not result or result.outdated or result.withdrawn or result.is_earlier_text:
            return False
        weights.add((name, result.revision))
    listings = sorted(selection.results, key=lambda result: result.listed_at)
    newest = {result.model: result.revision for result in listings}
    return all((name, newest.get(name)) in weights for name, _ in weights)
