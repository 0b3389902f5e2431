"""The sections that are drawn: training, context, the spread of the loss, and sweeps."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from ray_eval.report.blocks import interval, number
from ray_eval.report.page.charts import COLOURS, Level, Line, Scale, draw
from ray_eval.report.page.parts import Cell, Chart, Part, Section, Table, bars, name, short
from ray_eval.report.page.selection import Selection, grouped
from ray_eval.store.store import Row, is_sample
from ray_eval.store.views import cut_of, marked, marks_of

_MOST_SERIES = 20
_MOST_CHARTS = 6
_WITHIN_SIGHT = 4  # times the curves' range; a level further off would flatten them


def training(selection: Selection, changes: pl.DataFrame) -> Section:
    flagged = set(changes.filter("is_regression").select("evaluation_id", "model").rows())
    stepped = (r for r in reversed(selection.latest) if r["series"] and r["step"] is not None)
    series = grouped(stepped, lambda row: (row["series"], row["tokenizer_fingerprint"]))
    series = [rows for rows in series if len({r["step"] for r in rows if r["ppl"]}) > 1]
    series.sort(key=lambda rows: not any((r["evaluation_id"], r["model"]) in flagged for r in rows))
    lead = "Perplexity on a log axis, with 95% bands. A red ring marks a regression."
    if more := len(series[_MOST_SERIES:]):
        lead += f" {more:,} more series are in the view history."
    charts = [_series(rows, flagged, selection) for rows in series[:_MOST_SERIES]]
    return Section("training", "Training", lead, charts)


def _series(rows: list[Row], flagged: set[tuple[str, str]], selection: Selection) -> Chart:
    # By corpus, so that each has one colour in all charts.
    rows = sorted(rows, key=lambda row: (row["corpus"], _conditions(row), row["step"]))
    curves = grouped(
        (row for row in rows if row["ppl"]), lambda row: (row["corpus"], *_conditions(row))
    )
    lines, legend, levels = [], [], [Level("perfect", 1)]
    levels += [Level("uniform", size) for size in [rows[0]["vocabulary"]] if size]
    for colour, curve in zip(COLOURS, curves, strict=False):
        step, ppl, low, high = (
            [r[n] for r in curve] for n in ("step", "ppl", "ppl_low", "ppl_high")
        )
        lines.append(Line(step, ppl, colour, (low, high)))
        legend.append((colour, short(_label(curve[0], [first for first, *_ in curves]))))
        levels += [
            Level(row["baseline"] * (len(lines) == 1), row["ppl"], colour)
            for row in selection.rows("baselines", curve[-1]["evaluation_id"])
            if row["baseline"].endswith("gram")
        ]
    drawn = [row for curve in curves[: len(COLOURS)] for row in curve]
    least, most = min(row["ppl"] for row in drawn), max(row["ppl"] for row in drawn)
    near = [level for level in levels if least / _WITHIN_SIGHT <= level.y <= most * _WITHIN_SIGHT]
    far = ", ".join(f"{one.label} {one.y:,.6g}" for one in levels if one.label and one not in near)
    notes = [f"Off the scale: {far}."] * bool(far)
    if overflowed := sorted({row["step"] for row in rows if not row["ppl"]}):
        notes.append(short(f"Too high to draw at step {', '.join(map(str, overflowed))}."))
    if sampled := sorted({row["step"] for row in drawn if is_sample(row)}):
        notes.append(short(f"Estimated from a sample at step {', '.join(map(str, sampled))}."))
    if more := len(curves) - len(lines):
        notes.append(f"{more} more corpora are not drawn.")
    alarms = [(r["step"], r["ppl"]) for r in drawn if (r["evaluation_id"], r["model"]) in flagged]
    svg = draw(lines, ("step", "linear"), ("perplexity", "log"), near, alarms)
    return Chart(short(rows[0]["series"]), svg, legend, " ".join(notes))


def _conditions(row: Row) -> tuple[str, ...]:
    """A line joins only results that share these."""
    return cut_of(row), f"version {row['corpus_fingerprint'][:6]}", row["dtype"], row["engine"]


def _label(row: Row, firsts: list[Row]) -> str:
    """Its corpus, and what tells it from the other lines of that corpus."""
    rivals = (_conditions(other) for other in firsts if other["corpus"] == row["corpus"])
    own = zip(_conditions(row), zip(*rivals, strict=True), strict=True)
    unlike = [text for text, all_ in own if len(set(all_)) > 1]
    return " · ".join([row["corpus"], *unlike, *["earlier text"] * row["is_earlier_text"]])


def positions(selection: Selection) -> Section:
    def lines(rows: list[Row], colour: str) -> list[Line]:
        return [
            Line([r["context_from"] for r in rows], [r["nll"] / r["tokens"] for r in rows], colour)
        ]

    axes: _Axes = ("tokens of context, from", "doubling"), ("nats a token", "linear")
    lead = "The mean loss, by how much text came before. Each tokenizer has a chart of its own."
    return Section(
        "positions",
        "Loss by context position",
        lead,
        _of_leaders(selection, "positions", lines, axes),
    )


def histograms(selection: Selection) -> Section:
    def lines(rows: list[Row], colour: str) -> list[Line]:
        shares = np.array([row["tokens"] for row in rows]) / sum(row["tokens"] for row in rows)
        shown = rows[: np.searchsorted(shares.cumsum(), 0.999) + 1]
        edges = [
            edge for row in shown for edge in (row["nll_from"], row["nll_to"] or row["nll_from"])
        ]
        return [
            Line(edges, np.repeat(100 * shares[: len(shown)], 2).tolist(), colour, has_dots=False)
        ]

    axes: _Axes = ("loss in nats", "linear"), ("% of tokens", "linear")
    lead = "How the loss is spread over tokens, but for the costliest one in a thousand."
    return Section(
        "histogram", "Loss per token", lead, _of_leaders(selection, "histogram", lines, axes)
    )


def temperatures(selection: Selection) -> Section:
    def lines(rows: list[Row], colour: str) -> list[Line]:
        at, ceiling = [row["temperature"] for row in rows], 3 * max(row["ppl"] or 0 for row in rows)
        own = [row["entropy_ppl"] if row["entropy_ppl"] < ceiling else None for row in rows]
        return [
            Line(at, [row["ppl"] for row in rows], colour),
            Line(at, own, colour, is_dashed=True),
        ]

    axes: _Axes = ("temperature", "linear"), ("perplexity", "log")
    lead = (
        "Perplexity on the text, and dashed, the model's own: what it expects of itself. "
        "They cross at the best temperature."
    )
    return Section(
        "temperatures", "Temperatures", lead, _of_leaders(selection, "temperatures", lines, axes)
    )


_Axes = tuple[tuple[str, Scale], tuple[str, Scale]]


def _of_leaders(
    selection: Selection, table: str, lines: Callable[[list[Row], str], list[Line]], axes: _Axes
) -> Sequence[Chart]:
    """A chart for each board and tokenizer, of its best few models that have this table."""
    charts: list[Chart] = []
    has_table = set(selection.store.keys(table))
    for board in selection.boards:
        able = (row for row in board.rows if row["evaluation_id"] in has_table)
        for rows in grouped(able, lambda row: row["tokenizer_fingerprint"])[
            : _MOST_CHARTS - len(charts)
        ]:
            shown = list(zip(COLOURS, rows, strict=False))
            drawn = [
                one
                for c, row in shown
                for one in lines(selection.rows(table, row["evaluation_id"]), c)
            ]
            note = f"The best {len(shown)} of {len(rows):,}." if len(rows) > len(shown) else ""
            legend = [(colour, marked(short(row["model"]), row)) for colour, row in shown]
            charts.append(Chart(board.title, draw(drawn, *axes), legend, note))
    return charts


def sweeps(selection: Selection) -> Section:
    every = grouped(selection.newest.to_dicts(), lambda row: (row["model"], row["corpus"]))
    swept = [rows for rows in every if len(set(map(cut_of, rows))) > 1][:_MOST_CHARTS]
    lead = "One model on one corpus, cut in several ways."
    return Section(
        "sweeps", "Protocols and contexts", lead, [p for rows in swept for p in _sweep(rows)]
    )


def _sweep(rows: list[Row]) -> Iterator[Part]:
    title = f"{short(rows[0]['model'])} · {short(rows[0]['corpus'])}"
    rows = sorted(rows, key=lambda row: (row["protocol"], row["context"], row["stride"] or 0))[:100]
    cells = [
        [
            name(cut_of(row), marks_of(row)),
            Cell(*interval(row, "bpb", 4), style="strong"),
            bar,
            Cell(number(row["ppl"], 2)),
            Cell(f"{row['tokens']:,}"),
        ]
        for row, bar in zip(rows, bars(rows, "bpb"), strict=True)
    ]
    headers = [
        name("protocol"),
        Cell("bits/byte"),
        Cell(style="bar"),
        Cell("perplexity"),
        Cell("tokens"),
    ]
    yield Table(title, headers, cells)

    def kind(row: Row) -> str:
        is_usual = row["stride"] in (None, row["context"] // 2)
        return str(row["protocol"]) + ("" if is_usual else f", stride {row['stride']}")

    curves = list(zip(COLOURS, (c for c in grouped(rows, kind) if len(c) > 1), strict=False))
    if curves:
        lines = [
            Line([r["context"] for r in c], [r["bpb"] for r in c], colour) for colour, c in curves
        ]
        svg = draw(lines, ("context", "doubling"), ("bits/byte", "linear"))
        yield Chart(title, svg, [(colour, kind(curve[0])) for colour, curve in curves])
