"""Tables of the metrics that a task of lm-eval defines for itself."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Table, table
from ray_eval.report.formats import number
from ray_eval.store.columns import Row
from ray_eval.store.records import Comparison, Metric

_ESTIMATE = "value (95% interval)"
_write = partial(number, digits=4)


def metrics_table(first: str, named: Iterable[tuple[str, Sequence[Metric] | None]]) -> Table | None:
    """`first` is the header over the names."""
    rows = [
        [cells.name(name), _name(one.metric, one.higher_is_better), _estimate(one)]
        for name, metrics in named
        for one in metrics or ()
    ]
    return table([first, "lm-eval's metric", _ESTIMATE], rows, names=2) if rows else None


def subgroups(rows: Sequence[Row], domains: Sequence[Row]) -> Iterator[tuple[str, list[Metric]]]:
    """Takes a result's rows of `metrics`, and yields those of the groups within its own."""
    members = {row["domain"] for row in domains}
    for row in rows:
        if not row["is_overall"] and row["task"] not in members:
            yield row["task"], [Metric.from_row(row)]


def paired_metrics_table(comparison: Comparison) -> Table | None:
    rows: list[list[str | Cell]] = [
        [
            _name(one.metric, one.higher_is_better),
            _write(one.reference_value),
            _write(one.value),
            cells.with_interval(one.delta, partial(_write, sign="+")),
        ]
        for one in comparison.metrics or ()
    ]
    headers = "lm-eval's metric", "reference", "candidate", "change (95% interval)"
    return table(headers, rows) if rows else None


def _name(metric: str, higher_is_better: bool) -> Cell:
    return cells.name(metric, "" if higher_is_better else "lower is better")


def _estimate(metric: Metric) -> Cell:
    return cells.with_interval(metric.interval, _write)
