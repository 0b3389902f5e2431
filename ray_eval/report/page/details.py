"""Builds the tables and charts of the view Details."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ray_eval.analysis.boards import Board
from ray_eval.analysis.held_out import without_overlaps
from ray_eval.core.groups import grouped
from ray_eval.measures.baselines import COMPRESSORS
from ray_eval.measures.loss import LOSS_BIN_NATS
from ray_eval.report.blocks import Cell, Table, table
from ray_eval.report.cells import counted, figure, model, name, with_interval
from ray_eval.report.explanations import reference_point
from ray_eval.report.formats import noted, number, percent, short, size
from ray_eval.report.labels import marks_of
from ray_eval.report.page.parts import Chart, Line, Part, Section
from ray_eval.report.stored.selection import MOST_ROWS, Selection
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Interval, Row
from ray_eval.store.records import Result, ViewedResult

_MOST_CHARTS = 6
_MOST_LINES = 6
_MOST_HEAT_MAPS = 4
_MOST_DOMAINS = 24
_MOST_PROTOCOLS = 100
_MOST_AGAINST_COMPRESSORS = 5
_HOTTEST = 0.5


def domains(selection: Selection) -> Section:
    heat_maps = filter(None, (_heat_map(board, selection) for board in selection.boards))
    shown = list(itertools.islice(heat_maps, _MOST_HEAT_MAPS))
    lead = "The stronger a cell's colour, the further that model is behind the domain's best."
    return Section("domains", "Models and domains", lead, shown)


def _heat_map(board: Board, selection: Selection) -> Table | None:
    of_best = selection.rows("domains", board.best.evaluation_id)
    sizes = Counter({row["domain"]: row["bytes"] for row in of_best})
    if len(sizes) < 2:
        return None
    shown = sorted((domain for domain, _ in sizes.most_common(_MOST_DOMAINS)), key=str)
    results = board.contenders[:MOST_ROWS]
    is_task = board.best.is_task
    source, measure = ("task_domains", "acc") if is_task else ("domains", "bpb")
    scores = []  # a list of the domains' scores for each model
    for result in results:
        own = {row["domain"]: row[measure] for row in selection.rows(source, result.evaluation_id)}
        scores.append([own.get(domain) for domain in shown])
    pick_best = max if is_task else min
    best = [pick_best(filter(None, column), default=0) for column in zip(*scores, strict=True)]
    lags = [list(map(_lag, row, best)) for row in scores]
    hottest = min(max(0.01, *map(max, lags)), _HOTTEST)

    def cell(score: float | None, lag: float) -> Cell:
        text = percent(score) if is_task else number(score, 3)
        return Cell(text, value=score, heat=min(lag / hottest, 1))

    rows = [
        [model(result), *map(cell, own_scores, own_lags)]
        for result, own_scores, own_lags in zip(results, scores, lags, strict=True)
    ]
    note = "Accuracy." if is_task else "Bits per byte."
    if len(rows) > 1:
        note += f" The strongest colour is {hottest:.0%} behind, or more."
    if len(sizes) > len(shown):
        note += f" These are the largest of {len(sizes):,} domains."
    headers = [Cell(short(domain or NO_DOMAIN), style="domain") for domain in shown]
    return table(["model", *headers], rows, title=short(board.title), note=note)


def _lag(score: float | None, best: float) -> float:
    return abs(score / best - 1) if score is not None and best else 0


def positions(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        losses = [row["nll"] / row["tokens"] for row in rows]
        return [Line(label, [row["context_from"] for row in rows], losses, colour)]

    axes = Chart("", [], "tokens of context, from", "doubling", "nats per token")
    lead = "The mean loss, by how much text came before. Each tokenizer has a chart of its own."
    charts = _charts_of_leaders(selection, "positions", lines, axes)
    return Section("positions", "Loss by context position", lead, charts)


def histograms(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        tokens = np.array([row["tokens"] for row in rows])
        shares = tokens / tokens.sum()
        bins = np.searchsorted(shares.cumsum(), 0.999) + 1
        losses = [row["nll_from"] for row in rows[:bins]]
        return [Line(label, losses, (100 * shares[:bins]).tolist(), colour)]

    y_title = f"% of tokens, in bins of {LOSS_BIN_NATS} nats"
    axes = Chart("", [], "loss in nats, from", "linear", y_title)
    lead = "How the loss is spread over tokens, but for the costliest one in a thousand."
    charts = _charts_of_leaders(selection, "histogram", lines, axes)
    return Section("histogram", "Loss per token", lead, charts)


def temperatures(selection: Selection) -> Section:
    def lines(rows: list[Row], label: str, colour: int) -> list[Line]:
        x = [row["temperature"] for row in rows]
        ceiling = 3 * max(row["ppl"] or 0 for row in rows)
        own = [row["entropy_ppl"] if row["entropy_ppl"] < ceiling else None for row in rows]
        return [
            Line(label, x, [row["ppl"] for row in rows], colour),
            Line("its own", x, own, colour, dash=1),
        ]

    axes = Chart("", [], "temperature", "linear", "perplexity", "log")
    lead = (
        "Perplexity on the text, and dashed, the model's own: what it expects of itself. "
        "They cross at the best temperature."
    )
    charts = _charts_of_leaders(selection, "temperatures", lines, axes)
    return Section("temperatures", "Temperatures", lead, charts)


def _charts_of_leaders(
    selection: Selection,
    source: str,
    lines_of: Callable[[list[Row], str, int], list[Line]],
    axes: Chart,
) -> list[Chart]:
    """Makes a chart for each board and tokenizer, of the best models that have the table."""
    charts: list[Chart] = []
    stored = set(selection.store.keys(source))
    for board in selection.boards:
        if board.best.is_task or not board.best.tokens:  # Chats may be only tool calls.
            continue
        with_table = [result for result in board.contenders if result.evaluation_id in stored]
        groups = grouped(with_table, lambda result: result.tokenizer_fingerprint)
        for results in groups[: _MOST_CHARTS - len(charts)]:
            lines = []
            for result in results[:_MOST_LINES]:
                colour = selection.colour_on(board, result)
                label = noted(short(result.model), marks_of(result))
                lines += lines_of(selection.rows(source, result.evaluation_id), label, colour)
            note = ""
            if len(results) > _MOST_LINES:
                note = f"The best {_MOST_LINES} of {len(results):,}."
            charts.append(replace(axes, title=short(board.title), lines=lines, note=note))
    return charts


def sweeps(selection: Selection) -> Section:
    of_text = [result for result in ViewedResult.from_frame(selection.newest) if not result.is_task]
    groups = grouped(of_text, lambda result: (result.model, result.corpus))
    swept = [group for group in groups if len({result.protocol_label for result in group}) > 1]
    parts: list[Part] = []
    for group in swept[:_MOST_CHARTS]:
        parts += _sweep(group, selection.colours[group[0].run])
    lead = "One model on one corpus, cut in several ways. Compare tells two of these apart."
    return Section("sweeps", "Protocols and contexts", lead, parts)


def _sweep(results: Sequence[Result], colour: int) -> Iterator[Part]:
    title = f"{short(results[0].model)} · {short(results[0].corpus)}"
    ordered = sorted(results, key=lambda one: (one.protocol, one.context, one.stride or 0))
    shown = ordered[:_MOST_PROTOCOLS]
    rows = [
        [
            name(result.protocol_label, marks_of(result)),
            _bits_per_byte(result.bpb, "strong"),
            figure(result.ppl.value, 2),
            counted(result.tokens),
        ]
        for result in shown
    ]
    yield table(["protocol", "bits/byte", "perplexity", "tokens"], rows, title=title)

    curves = [curve for curve in grouped(shown, _curve_label) if len(curve) > 1]
    lines = []
    for curve in curves[:_MOST_LINES]:
        contexts = [result.context for result in curve]
        scores = [result.bpb.value for result in curve]
        lines.append(Line(_curve_label(curve[0]), contexts, scores, colour))
    if lines:
        yield Chart(title, lines, "context", "doubling", "bits/byte")


def _curve_label(result: Result) -> str:
    if result.stride in (None, result.context // 2):
        return result.protocol
    return f"{result.protocol}, stride {result.stride}"


def _bits_per_byte(estimate: Interval, style: str = "") -> Cell:
    return with_interval(estimate, lambda value: number(value, 4), style)


def compressors(selection: Selection) -> Section:
    tables = filter(None, (_against_compressors(board, selection) for board in selection.boards))
    lead = (
        "To what size each would compress the text. A decoder would need the model's weights too."
    )
    return Section("compressors", "Against compressors", lead, list(tables))


def _against_compressors(board: Board, selection: Selection) -> Table | None:
    whole = [result for result in board.contenders if result.rank and not result.is_sample]
    results = whole[:_MOST_AGAINST_COMPRESSORS]
    stored = (selection.rows("baselines", result.evaluation_id) for result in results)
    baselines = next(filter(None, stored), [])
    rivals = [reference_point(row, results[0]) for row in baselines]
    rivals = [rival for rival in rivals if rival.name in COMPRESSORS]
    if not rivals:
        return None
    worst = max(filter(None, [one.bpb.value for one in results] + [one.bpb for one in rivals]))

    def row(label: Cell, bpb: float | None, style: str, *sizes: int | None) -> list[Cell]:
        bar = Cell(style=style, bar={"low": 0, "high": (bpb or 0) / worst})
        return [label, figure(bpb, 3, "strong"), bar, *(Cell(size(n), value=n) for n in sizes)]

    rows = [
        row(model(one), one.bpb.value, "bar solid", one.compressed_bytes, one.description_bytes)
        for one in results
    ]
    rows += [
        row(name(one.name), one.bpb, "bar solid faint", one.compressed_bytes, None)
        for one in rivals
    ]
    rows.sort(key=lambda cells: cells[1].value or 0)
    headers: list[str | Cell] = ["model", "bits/byte", Cell(style="bar"), "size", "with weights"]
    return table(headers, rows, title=f"{short(board.title)} · {size(results[0].bytes)} of text")


def overlaps(selection: Selection) -> Section:
    shown = [result for board in selection.boards for result in board.contenders][:MOST_ROWS]
    rows = []
    for held_out in without_overlaps(selection.store, shown):
        if held_out.clean_documents is None:
            continue
        result = held_out.result
        flagged = result.documents - held_out.clean_documents
        rows.append(
            [
                model(result),
                name(result.corpus, result.protocol_label),
                Cell(f"{flagged:,} of {result.documents:,}", value=flagged),
                _bits_per_byte(result.bpb),
                _bits_per_byte(held_out.clean_bpb),
            ]
        )
    headers = "model", "corpus", "flagged", "bits/byte", "without them"
    lead = "Results with and without the documents that repeat, or that the training text holds."
    return Section("overlaps", "Held out", lead, [table(headers, rows, names=2)] if rows else [])
