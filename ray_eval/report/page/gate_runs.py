"""Finds the comparisons that one run of a gate judged together.

Only those are weighed against each other. Others may have met other limits, or fewer corpora.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ray_eval.models.cache_types import without_cache_type
from ray_eval.report.page.selection import Selection
from ray_eval.store.records import Comparison, Run

_USE = ["model", "evaluation_id"]


class GateRun(NamedTuple):
    run: Run
    comparisons: list[Comparison]


def gate_runs(selection: Selection) -> Iterator[GateRun]:
    """Yields the runs whose verdicts all still stand, the newest first."""
    tables = selection.tables
    judged = tables.comparisons.filter(pl.col("verdict").is_not_null()).collect()
    runs = tables.runs.collect().join(judged, "run_id", "semi")
    newest = _newest_weights(selection)
    for run in Run.from_frame(runs.sort("started_at", descending=True)):
        comparisons = Comparison.from_frame(judged.filter(run_id=run.run_id))
        # A later gate takes over each pair that it judges again. The rest may lack the smallest
        # candidate, or the corpus on which one failed.
        if len(comparisons) == run.judged and _is_current(comparisons, selection, newest):
            yield GateRun(run, comparisons)


def _newest_weights(selection: Selection) -> dict[str, str]:
    """Returns the weights that each name last stood for, with whichever cache."""
    runs = selection.tables.runs.select("run_id", time="started_at")
    in_runs = selection.tables.outcomes.join(runs, "run_id").select(*_USE, "time").collect()
    listed = selection.index.select(*_USE, time="listed_at")
    uses = pl.concat([in_runs.join(listed, _USE, "semi"), listed]).sort("time")
    return {
        without_cache_type(name): selection.by_id[key].revision
        for name, key in uses.select(_USE).unique(keep="last", maintain_order=True).rows()
    }


def _is_current(
    comparisons: Sequence[Comparison], selection: Selection, newest: dict[str, str]
) -> bool:
    """Says that no result is gone or outdated, and that no name stands for other weights now."""
    sides = {(one.evaluation_id, one.candidate) for one in comparisons}
    sides |= {(one.reference_id, one.reference) for one in comparisons}
    weights: set[tuple[str, str]] = set()
    for key, name in sides:
        result = selection.by_id.get(key)
        if not result or result.outdated or result.withdrawn or result.is_earlier_text:
            return False
        weights.add((without_cache_type(name), result.revision))
    return all((name, newest.get(name)) in weights for name, _ in weights)
