"""Builds the charts of loss against the number of parameters."""

import re
from collections.abc import Sequence

from ray_eval.analysis.boards import Board
from ray_eval.core.groups import grouped
from ray_eval.report.formats import noted, short
from ray_eval.report.labels import marks_of
from ray_eval.report.page.parts import Chart, Line, Section
from ray_eval.report.stored.selection import Selection
from ray_eval.store.records import Result

_MOST_CHARTS = 6
_MOST_LINES = 8
_SIZE = re.compile(r"(?<![a-z\d])\d+(\.\d+)?[kmb](?![a-z\d])", re.I)


def sizes_section(selection: Selection) -> Section:
    every = (_chart(board, selection) for board in selection.boards)
    charts = list(filter(None, every))[:_MOST_CHARTS]
    lead = "A line joins models whose names differ only in their size. Nothing is fitted."
    return Section("sizes", "Loss against size", lead, charts)


def _chart(board: Board, selection: Selection) -> Chart | None:
    sized = [one for one in board.contenders if one.parameters and one.rank and one.bpb.value]
    if len({result.parameters for result in sized}) < 2:
        return None
    families = grouped(sized, lambda result: _SIZE.sub("*", result.run))
    families.sort(key=len, reverse=True)
    lines = [_line(own, selection.colour_on(board, own[0])) for own in families[:_MOST_LINES]]
    notes = []
    if len(board.contenders) < len(board.results):
        notes.append("Each series is shown by its best checkpoint.")
    drawn = sum(len(line.x) for line in lines)
    if drawn < len(board.contenders):
        notes.append(f"{drawn:,} of {len(board.contenders):,} models are drawn.")
    y_title = "bits/byte of the right answers" if board.best.is_task else "bits/byte"
    return Chart(short(board.title), lines, "parameters", "log", y_title, note=" ".join(notes))


def _line(family: Sequence[Result], colour: int) -> Line:
    """Takes the best first, and keeps that one of several with one size."""
    by_size = {result.parameters or 0: result for result in reversed(family)}
    results = [by_size[size] for size in sorted(by_size)]
    names = [noted(short(result.model), marks_of(result)) for result in results]
    losses = [result.bpb.value for result in results]
    if len(results) == 1:
        return Line(names[0], list(by_size), losses, colour, names=[""])
    return Line(short(_SIZE.sub("*", results[0].run)), sorted(by_size), losses, colour, names=names)
