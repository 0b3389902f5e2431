"""Finds the comparisons that one run of a gate judged together.

Only those are weighed against each other. Others may have met other limits, or fewer corpora.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_eval.report.blocks import Finding
from ray_eval.report.sizes import choice_finding
from ray_eval.report.stored.selection import Selection
from ray_eval.report.stored.weights import sides_of
from ray_eval.store.records import Comparison, Run


class GateRun(NamedTuple):
    run: Run
    comparisons: list[Comparison]


def gate_runs(selection: Selection) -> Iterator[GateRun]:
    """Yields the runs whose verdicts all still stand, the newest first."""
    judged = selection.last_judged
    runs = selection.tables.runs.collect().join(judged, "run_id", "semi")
    for run in Run.from_frame(runs.sort("started_at", descending=True)):
        comparisons = Comparison.from_frame(judged.filter(run_id=run.run_id))
        # A later gate takes over each pair that it judges again. The rest may lack the smallest
        # candidate, or the corpus on which one failed.
        if len(comparisons) == run.judged and _is_current(comparisons, selection):
            yield GateRun(run, comparisons)


def choice_of(gate: GateRun, selection: Selection) -> Finding | None:
    results = [
        selection.by_id[key] for key, _ in sides_of(gate.comparisons) if key in selection.by_id
    ]
    defaults = {one.context for one in results if one.is_default_context}
    asked = {one.context for one in results} - defaults
    return choice_finding(
        gate.comparisons, gate.run.unscored or (), gate.run.gate_groups or 0, asked
    )


def _is_current(comparisons: Sequence[Comparison], selection: Selection) -> bool:
    """Says that no result is gone or outdated, and that no name stands for other weights now."""
    sides = sides_of(one for one in comparisons if one.has_results)
    results = [selection.by_id.get(key) for key, _ in sides]
    if any(not one or one.outdated or one.withdrawn or one.is_earlier_text for one in results):
        return False
    return not selection.weights.replaced(comparisons)
