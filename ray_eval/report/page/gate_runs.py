"""Finds the comparisons that one run of a gate judged together.

Only those are weighed against each other. Others may have met other limits, or fewer corpora.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ray_eval.report.page.selection import Selection
from ray_eval.store.records import Comparison, Run


class GateRun(NamedTuple):
    run: Run
    comparisons: list[Comparison]
    unscored: list[str]  # the candidates that have no comparison


def gate_runs(selection: Selection) -> Iterator[GateRun]:
    """Yields the runs whose verdicts all still stand, the newest first."""
    tables = selection.tables
    judged = tables.comparisons.filter(pl.col("verdict").is_not_null()).collect()
    runs = tables.runs.collect().join(judged, "run_id", "semi")
    for run in Run.from_frame(runs.sort("started_at", descending=True)):
        comparisons = Comparison.from_frame(judged.filter(run_id=run.run_id))
        # A later gate takes over each pair that it judges again. The rest may lack the smallest
        # candidate, or the corpus on which one failed.
        if len(comparisons) != run.judged or not _is_current(comparisons, selection):
            continue
        compared = {name for one in comparisons for name in (one.reference, one.candidate)}
        models = tables.outcomes.filter(run_id=run.run_id).collect()["model"]
        unscored = [name for name in dict.fromkeys(models) if name not in compared]
        yield GateRun(run, comparisons, unscored)


def _is_current(comparisons: Sequence[Comparison], selection: Selection) -> bool:
    """Says that no result is gone or outdated, and that no name stands for other weights now."""
    sides = {(one.evaluation_id, one.candidate) for one in comparisons}
    sides |= {(one.reference_id, one.reference) for one in comparisons}
    weights: set[tuple[str, str]] = set()
    for key, name in sides:
        result = selection.by_id.get(key)
        if not result or result.outdated or result.withdrawn or result.is_earlier_text:
            return False
        weights.add((name, result.revision))
    listings = sorted(selection.results, key=lambda result: result.listed_at)
    newest = {result.model: result.revision for result in listings}
    return all((name, newest.get(name)) in weights for name, _ in weights)
