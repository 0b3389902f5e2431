"""The charts of the details: context, the spread of the loss, temperatures and sweeps."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ray_eval.measures.loss import LOSS_BIN_NATS
from ray_eval.report.blocks import number
from ray_eval.report.page.parts import (
    Cell,
    Chart,
    Line,
    Part,
    Section,
    Table,
    counted,
    measured,
    name,
    short,
)
from ray_eval.report.page.selection import Selection, grouped
from ray_eval.store.store import Row, is_task
from ray_eval.store.views import cut_of, marked, marks_of

_MOST_CHARTS = _MOST_LINES = 6


def positions(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        losses = [row["nll"] / row["tokens"] for row in rows]
        return [Line(label, [row["context_from"] for row in rows], losses, colour)]

    blank = Chart("", [], "tokens of context, from", "doubling", "nats per token")
    lead = "The mean loss, by how much text came before. Each tokenizer has a chart of its own."
    charts = _of_leaders(selection, "positions", lines, blank)
    return Section("positions", "Loss by context position", lead, charts)


def histograms(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        shares = np.array([row["tokens"] for row in rows]) / sum(row["tokens"] for row in rows)
        shown = rows[: np.searchsorted(shares.cumsum(), 0.999) + 1]
        percentages = (100 * shares[: len(shown)]).tolist()
        return [Line(label, [row["nll_from"] for row in shown], percentages, colour)]

    y_title = f"% of tokens, in bins of {LOSS_BIN_NATS} nats"
    blank = Chart("", [], "loss in nats, from", "linear", y_title)
    lead = "How the loss is spread over tokens, but for the costliest one in a thousand."
    charts = _of_leaders(selection, "histogram", lines, blank)
    return Section("histogram", "Loss per token", lead, charts)


def temperatures(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        at, ceiling = [row["temperature"] for row in rows], 3 * max(row["ppl"] or 0 for row in rows)
        own = [row["entropy_ppl"] if row["entropy_ppl"] < ceiling else None for row in rows]
        return [
            Line(label, at, [row["ppl"] for row in rows], colour),
            Line("its own", at, own, colour, is_dashed=True),
        ]

    blank = Chart("", [], "temperature", "linear", "perplexity", "log")
    lead = (
        "Perplexity on the text, and dashed, the model's own: what it expects of itself. "
        "They cross at the best temperature."
    )
    charts = _of_leaders(selection, "temperatures", lines, blank)
    return Section("temperatures", "Temperatures", lead, charts)


def _of_leaders(
    selection: Selection,
    table: str,
    lines: Callable[[list[Row], str, int], list[Line]],
    blank: Chart,
) -> list[Chart]:
    """A chart for each board and tokenizer, of its best few models that have this table."""
    charts: list[Chart] = []
    has_table = set(selection.store.keys(table))
    for board in selection.boards:
        able = (r for r in board.contenders if r["evaluation_id"] in has_table and not is_task(r))
        alike = grouped(able, lambda row: row["tokenizer_fingerprint"])
        for rows in alike[: _MOST_CHARTS - len(charts)]:
            drawn = [
                line
                for colour, row in enumerate(rows[:_MOST_LINES])
                for line in lines(
                    selection.rows(table, row["evaluation_id"]),
                    marked(short(row["model"]), row),
                    colour,
                )
            ]
            note = f"The best {_MOST_LINES} of {len(rows):,}." * (len(rows) > _MOST_LINES)
            charts.append(replace(blank, title=short(board.title), lines=drawn, note=note))
    return charts


def sweeps(selection: Selection) -> Section:
    of_text = (row for row in selection.newest.to_dicts() if not is_task(row))
    every = grouped(of_text, lambda row: (row["model"], row["corpus"]))
    swept = [rows for rows in every if len(set(map(cut_of, rows))) > 1][:_MOST_CHARTS]
    lead = "One model on one corpus, cut in several ways. Compare tells two of these apart."
    return Section(
        "sweeps", "Protocols and contexts", lead, [p for rows in swept for p in _sweep(rows)]
    )


def _sweep(rows: list[Row]) -> Iterator[Part]:
    title = f"{short(rows[0]['model'])} · {short(rows[0]['corpus'])}"
    rows = sorted(rows, key=lambda row: (row["protocol"], row["context"], row["stride"] or 0))[:100]
    cells = [
        [
            name(cut_of(row), marks_of(row)),
            measured(row, "bpb", 4, "strong"),
            Cell(number(row["ppl"], 2), value=row["ppl"]),
            counted(row["tokens"]),
        ]
        for row in rows
    ]
    yield Table(title, [name("protocol"), *map(Cell, ("bits/byte", "perplexity", "tokens"))], cells)

    def kind(row: Row) -> str:
        is_usual = row["stride"] in (None, row["context"] // 2)
        return str(row["protocol"]) + ("" if is_usual else f", stride {row['stride']}")

    curves = [curve for curve in grouped(rows, kind) if len(curve) > 1][:_MOST_LINES]
    if lines := [
        Line(kind(curve[0]), [r["context"] for r in curve], [r["bpb"] for r in curve], colour)
        for colour, curve in enumerate(curves)
    ]:
        yield Chart(title, lines, "context", "doubling", "bits/byte")
