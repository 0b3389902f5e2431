"""Makes the finding of a sweep: what each longer context gains, and which is enough."""

from collections.abc import Iterator

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.sweeps import Sweep
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, quote, table
from ray_eval.report.formats import number, short
from ray_eval.report.labels import marked
from ray_eval.report.warnings import FEW_DOCUMENTS


def sweep_finding(sweep: Sweep, min_change: float) -> Finding:
    first = sweep.results[0]
    rows = [[cells.counted(first.context), cells.figure(first.bpb.value, 4), Cell(), Cell()]]
    for result, step in zip(sweep.results[1:], sweep.steps, strict=True):
        row = [cells.counted(result.context), cells.figure(result.bpb.value, 4)]
        rows.append([*row, cells.measured(step.paired.bpb_delta, "bpb_delta"), _change(step)])
    figure = table(
        ["context", "bits/byte", "change from the one before", "in perplexity"],
        rows,
        names=0,
        folding=(2, 3),
        title=f"{short(first.model)} · {short(first.corpus)} · {first.protocol}",
        note="Each change is paired document by document, and has its 95% interval.",
    )
    return Finding(list(_sentences(sweep, f"{100 * min_change:g}%")), figures=[figure])


def _sentences(sweep: Sweep, limit: str) -> Iterator[str]:
    longest = sweep.results[-1]
    opening = f"On {quote(longest.corpus)}, {quote(marked(longest))}"
    if sweep.enough:
        yield (
            f"{opening} needs a context of {sweep.enough.context:,} tokens: beyond it, up to "
            f"{longest.context:,}, the gain in perplexity is surely under {limit}."
        )
        if sweep.enough.full_context_share < FEW_DOCUMENTS:
            yield (
                f"Few documents ({sweep.enough.full_context_share:.0%}) fill that context, so "
                "longer ones may gain more."
            )
    elif sweep.steps[-1].paired.ppl_ratio.low is None:
        yield f"{opening} has too little text to tell which context is enough."
    else:
        last = sweep.steps[-1]
        gains = "still gains" if (last.paired.ppl_ratio.high or 1) < 1 else "may still gain"
        yield (
            f"{opening} {gains} at the longest context: from {last.reference_context:,} to "
            f"{last.context:,} tokens, perplexity changes by {_change(last)}."
        )
        yield f"No context is shown to be within {limit} of the longer ones."
    for step in sweep.steps:
        if (step.paired.ppl_ratio.low or 0) > 1:
            yield f"It is worse at {step.context:,} than at {step.reference_context:,}."


def _change(step: Compared) -> Cell:
    def write(ratio: float) -> str:
        return f"{number(100 * (ratio - 1), 2, '+')}%"

    return cells.with_interval(step.paired.ppl_ratio, write)
