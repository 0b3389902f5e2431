"""Finds the comparisons that one run of a gate judged together.

Only those are weighed against each other. Others may have met other limits, or fewer corpora.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ray_eval.models.cache_types import without_cache_type
from ray_eval.report.page.selection import Selection
from ray_eval.store.records import Comparison, Run


class GateRun(NamedTuple):
    run: Run
    comparisons: list[Comparison]


def gate_runs(selection: Selection) -> Iterator[GateRun]:
    """Yields the runs whose verdicts all still stand, the newest first."""
    tables = selection.tables
    judged = tables.comparisons.filter(pl.col("verdict").is_not_null()).collect()
    runs = tables.runs.collect().join(judged, "run_id", "semi")
    for run in Run.from_frame(runs.sort("started_at", descending=True)):
        comparisons = Comparison.from_frame(judged.filter(run_id=run.run_id))
        # A later gate takes over each pair that it judges again. The rest may lack the smallest
        # candidate, or the corpus on which one failed.
        if len(comparisons) == run.judged and _is_current(comparisons, selection):
            yield GateRun(run, comparisons)


def is_on_earlier_weights(comparison: Comparison, selection: Selection) -> bool:
    """Says whether the candidate's name has since stood for other weights."""
    return without_cache_type(comparison.candidate) in _replaced([comparison], selection)


def _is_current(comparisons: Sequence[Comparison], selection: Selection) -> bool:
    """Says that no result is gone or outdated, and that no name stands for other weights now."""
    results = [selection.by_id.get(key) for key, _ in _sides(comparisons)]
    if any(not one or one.outdated or one.withdrawn or one.is_earlier_text for one in results):
        return False
    return not _replaced(comparisons, selection)


def _replaced(comparisons: Sequence[Comparison], selection: Selection) -> set[str]:
    """Returns the names that now stand for none of these weights. A reference may share one."""
    weights = {
        (without_cache_type(name), selection.by_id[key].revision)
        for key, name in _sides(comparisons)
        if key in selection.by_id
    }
    newest = selection.newest_weights
    return {name for name, _ in weights if (name, newest.get(name)) not in weights}


def _sides(comparisons: Sequence[Comparison]) -> set[tuple[str, str]]:
    candidates = {(one.evaluation_id, one.candidate) for one in comparisons}
    return candidates | {(one.reference_id, one.reference) for one in comparisons}
