"""Makes the finding of a sweep: what each longer context gains, and which is enough."""

from collections.abc import Iterator, Sequence

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.sweeps import Sweep, measure_sweep
from ray_eval.core.errors import InputError
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table
from ray_eval.report.formats import number, short
from ray_eval.report.labels import marked
from ray_eval.report.warnings import FEW_DOCUMENTS
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Store


def sweep_finding(results: list[Result], min_change: float, store: Store) -> Finding:
    opening = f"On {quote(results[-1].corpus)}, {quote(marked(results[-1]))}"
    try:
        sweep = measure_sweep(results, min_change, store)
    except (InputError, StoreError) as error:
        sentences = [f"{opening} cannot be compared across its contexts.", quote(str(error))]
        return Finding(sentences, figures=[_table(results, ())])
    sentences = list(_sentences(opening, sweep, f"{100 * min_change:g}%"))
    return Finding(sentences, figures=[_table(results, sweep.steps)])


def _sentences(opening: str, sweep: Sweep, limit: str) -> Iterator[str]:
    last = sweep.steps[-1]
    if sweep.enough:
        yield (
            f"{opening} gains surely less than {limit} in perplexity from a context beyond "
            f"{sweep.enough.context:,} tokens, up to {last.context:,}."
        )
        if sweep.enough.full_context_share < FEW_DOCUMENTS:
            yield (
                f"Few documents ({sweep.enough.full_context_share:.0%}) fill that context, so "
                "longer documents may gain more."
            )
    elif last.paired.ppl_ratio.low is None:
        yield f"{opening} has too little text to tell which context is enough."
    else:
        gains = "still gains" if (last.paired.ppl_ratio.high or 1) < 1 else "may still gain"
        yield (
            f"{opening} {gains} at the longest context: from {last.reference_context:,} to "
            f"{last.context:,} tokens, perplexity changes by {_change(last)}."
        )
        yield f"No context is shown to be within {limit} of the longer ones."
    for step in sweep.steps:
        if (step.paired.ppl_ratio.low or 0) > 1:
            yield f"It is worse at {step.context:,} than at {step.reference_context:,}."


def _table(results: Sequence[Result], steps: Sequence[Compared]) -> Table:
    first = results[0]
    title = f"{short(first.model)} · {short(first.corpus)} · {first.protocol}"
    headers = ["context", "bits/byte"]
    rows = [[cells.counted(one.context), cells.figure(one.bpb.value, 4)] for one in results]
    if not steps:
        return table(headers, rows, names=0, title=title)
    rows[0] += [Cell(), Cell()]
    for row, step in zip(rows[1:], steps, strict=True):
        row.extend([cells.measured(step.paired.bpb_delta, "bpb_delta"), _change(step)])
    headers += ["change from the one before", "in perplexity"]
    note = "Each change is paired document by document, and has its 95% interval."
    return table(headers, rows, names=0, folding=(2, 3), title=title, note=note)


def _change(step: Compared) -> Cell:
    def write(ratio: float) -> str:
        return f"{number(100 * (ratio - 1), 2, '+')}%"

    return cells.with_interval(step.paired.ppl_ratio, write)
