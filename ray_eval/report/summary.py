"""A run's summary: what regressed, what failed, what waits, and what is new."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report.blocks import Block, Grid, Heading, Remark, interval
from ray_eval.report.tasks import points
from ray_eval.store.records import Change
from ray_eval.store.views import cut_of, marked

Row = Mapping[str, Any]

_MOST_ROWS = 20
_TO = "wrong", "right"
_ONE_RESULT = "evaluation_id", "model", "corpus"
_ONE_REGRESSION = (*_ONE_RESULT, "is_overall", "domain")
AGAINST = {"previous": "the one before", "best": "best so far", "baseline": "baseline"}


def worst_of_each(changes: Iterable[Row]) -> list[dict[str, Any]]:
    """One regression for a result and domain, however many references show it. Worst first."""
    flagged = sorted(
        (c for c in changes if c["is_regression"]), key=lambda c: -(c["ppl_ratio"] or 1e308)
    )
    found: dict[object, dict[str, Any]] = {}
    for change in flagged:
        found.setdefault(tuple(change[name] for name in _ONE_REGRESSION), {**change})
    return list(found.values())


def by_result(regressions: Iterable[Row]) -> list[list[dict[str, Any]]]:
    """A checkpoint regresses once on a corpus, in however many domains. Overall comes first."""
    found: dict[object, list[dict[str, Any]]] = {}
    for row in regressions:
        found.setdefault(tuple(row[name] for name in _ONE_RESULT), []).append({**row})
    return [sorted(rows, key=lambda row: not row["is_overall"]) for rows in found.values()]


def summary_report(
    run: Row,
    outcomes: Sequence[Row],
    changes: Sequence[Row],
    results: Sequence[Row],
    warnings: Sequence[str],
) -> Iterator[Block]:
    yield Heading(f"{run['job'] or 'ray-eval'}, {run['started_at']:%Y-%m-%d %H:%M} UTC")
    regressions = worst_of_each(changes)
    yield Remark(f"{_headline(run, len(by_result(regressions)))} {counts(run)}")
    if regressions:
        yield from regressions_report(regressions)
    if warnings:  # in a grid, whose cells stay text, since they name models
        yield Grid(["warning"], _some([[warning] for warning in warnings]))
    for outcome, title in ("failed", "Failed"), ("waiting", "Left for the next run"):
        rows = [[o["model"], o["reason"]] for o in outcomes if o["outcome"] == outcome]
        if rows:
            yield Heading(title)
            yield Grid(["model", "why"], _some(list(dict.fromkeys(map(tuple, rows)))), 2, (0, 1))
    scored = {(o["evaluation_id"], o["model"]) for o in outcomes if o["outcome"] == "scored"}
    if new := [row for row in results if (row["evaluation_id"], row["model"]) in scored]:
        yield Heading("New results")
        cells = [
            [marked(r["model"], r), r["corpus"], cut_of(r), *interval(r, "bpb", 4)] for r in new
        ]
        headers = ["model", "corpus", "protocol", "bits/byte", "95% interval"]
        if any(row["acc"] is not None for row in new):
            headers.append("accuracy")
            for own, row in zip(cells, new, strict=True):
                own.append("–" if row["acc"] is None else f"{row['acc']:.2%}")
        yield Grid(headers, _some(cells), 3)


def _headline(run: Row, regressions: int) -> str:
    if run["regressions"] is None:
        return f"The run has no summary: it is marked {run['status']}."
    found = f"{regressions:,} regression{'s' * (regressions != 1)}"
    told = (
        f"{found} in {run['compared']:,} comparisons." if run["compared"] else "Nothing to compare."
    )
    return told + (" A candidate did not pass its gate." if run["status"] == "gated" else "")


def counts(run: Row) -> str:
    told = ", ".join(f"{run[n] or 0:,} {n}" for n in ("scored", "reused", "failed", "waiting"))
    reused = f" {run['tokens_reused']:,} tokens reused." if run["tokens_reused"] else ""
    if not run["tokens_per_second"]:
        return f"{told}.{reused}"
    rate, hours = run["tokens_per_second"], run["worker_hours"]
    scored = f"{run['tokens']:,} tokens at {rate:,.0f} a second, in {hours:.3g} worker hours"
    return f"{told}. {scored}.{reused}"


def regressions_report(regressions: Sequence[Row]) -> Iterator[Block]:
    grouped = by_result(regressions)
    yield Heading("Regressions")
    regressions = [row for rows in grouped for row in rows]
    headers = ["model", "where", "against", "perplexity", "95% interval"]
    named_once = (not number for rows in grouped for number in range(len(rows)))
    cells = [
        [model * is_first, *rest]
        for is_first, (model, *rest) in zip(named_once, regression_cells(regressions), strict=True)
    ]
    yield Grid(headers, _some(cells), 3, (0, 1, 2))
    if of_tasks := [row for row in regressions if row.get("acc_delta") is not None]:
        cells = [
            [*named[:3], points(row["acc_delta"]), *(f"{row[f'flipped_to_{to}']:,}" for to in _TO)]
            for row, named in zip(of_tasks, regression_cells(of_tasks), strict=True)
        ]
        yield Grid(
            [*headers[:3], "accuracy", *(f"now {to}" for to in _TO)], _some(cells), 3, (0, 1, 2)
        )


def regression_cells(regressions: Sequence[Row]) -> Iterator[list[str]]:
    has_cuts = len(set(map(cut_of, regressions))) > 1
    for row in regressions:
        where = row["corpus"] + (
            " (overall)" if row["is_overall"] else f": {row['domain'] or '(none)'}"
        )
        against = f"{row['reference']} ({AGAINST[row['against']]})"
        yield [
            marked(row["model"], row),
            where + f" · {cut_of(row)}" * has_cuts,
            against,
            *rise_of(row),
        ]


def regression_notes(regressions: Sequence[Change]) -> list[str]:
    cells = regression_cells([change.to_row() for change in regressions])
    return [
        f"Regression: the perplexity of {model} on {where} is {rise} ({ends}) against {against}."
        for model, where, against, rise, ends in cells
    ]


def rise_of(change: Row) -> tuple[str, str]:
    """In perplexity, and its interval."""
    value, low, high = (_rise(change[f"ppl_ratio{end}"]) for end in ("", "_low", "_high"))
    return value, f"{low} to {high}"


def _rise(ratio: float | None) -> str:
    if ratio is None:  # too large for a float
        return "×∞"
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"×{ratio:.3g}"


def _some(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    more = [[f"and {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else []
    return [*rows[:_MOST_ROWS], *more]
