"""Builds the section that shows who leads on each text, and how far behind the others are."""

from collections.abc import Sequence
from dataclasses import replace

from ray_eval.analysis.boards import Board, RankedResult
from ray_eval.analysis.compare import compare_results
from ray_eval.core.errors import InputError
from ray_eval.report.blocks import Cell, Finding, Table
from ray_eval.report.cells import (
    counted,
    figure,
    link,
    link_to_pair,
    measured,
    model,
    with_interval,
)
from ray_eval.report.formats import joined, listed, noted, number, percent, plural, short
from ray_eval.report.headlines import headlines_of
from ray_eval.report.labels import marks_of
from ray_eval.report.page.parts import Leaderboard, Section
from ray_eval.report.stored.failures import standing_failures
from ray_eval.report.stored.last_runs import split_regressions
from ray_eval.report.stored.selection import MOST_ROWS, Selection
from ray_eval.report.warnings import doubts_about, outdated_notes
from ray_eval.store.columns import Interval
from ray_eval.store.files import StoreError
from ray_eval.store.records import Comparison, Result
from ray_eval.store.store import Store

_MOST_MODELS = 10
_MOST_DOUBTS = 5

_Columns = dict[str, list[Cell]]


class _Troubles:
    """Knows what a rank would hide: that a run has since regressed or broken."""

    def __init__(self, selection: Selection) -> None:
        new, earlier = split_regressions(selection)
        self._regressed = {(own[0].evaluation_id, own[0].model) for own in (*new, *earlier)}
        self._failures = standing_failures(selection)

    def has_regressed(self, result: Result) -> bool:
        return (result.evaluation_id, result.model) in self._regressed

    def of(self, series: Sequence[Result]) -> list[str]:
        newest = max(series, key=lambda checkpoint: checkpoint.step or 0)
        regressed = list(filter(self.has_regressed, series))
        if newest.step is None:
            return ["it regressed"] if regressed else []
        failed = [
            one.step
            for one in self._failures
            if one.series == newest.series and one.corpus in (None, newest.corpus)
            if (one.step or 0) > newest.step
        ]
        steps = {"regressed": [one.step for one in regressed], "could not be scored": failed}
        return [
            f"step {max(step or 0 for step in own)} {what}" for what, own in steps.items() if own
        ]


def leaderboards_section(selection: Selection) -> Section:
    lead = (
        "Differences are paired with the first model, document by document, with 95% intervals. "
        "A tie (=) means that a paired test cannot tell a model from the first of its rank, after "
        "correcting for the number of models."
    )
    hidden = len(selection.every_board) - len(selection.boards)
    if hidden:
        lead += f" Models has {plural(hidden, 'more leaderboard')}."
    store = selection.store
    troubles = _Troubles(selection)
    found = headlines_of(
        selection.boards,
        selection.every_board,
        selection.index,
        selection.suites,
        None,
        store,
    )
    return Section(
        "leaderboard", "Leaderboards", lead, [_part(*one, troubles, store) for one in found]
    )


def _part(finding: Finding, board: Board | None, troubles: _Troubles, store: Store) -> Leaderboard:
    """Shows the finding's own table if it has one, and else the board's models."""
    if board and not finding.figures:
        of_first = troubles.of(board.series[0]) if board.best.step is not None else []
        if of_first:
            warning = f"In the first's run, {joined(of_first)}."
            finding = replace(finding, sentences=[*finding.sentences, warning])
        return Leaderboard(finding, _table(board, troubles, store))
    (own,) = finding.figures
    own = replace(own, rows=own.rows[:MOST_ROWS], link=_link_to_all(board) if board else None)
    if len(own.rows) < len(finding.figures[0].rows):
        own = replace(own, note=f"{own.note} These are the first {MOST_ROWS}.")
    return Leaderboard(finding, own)


def _link_to_all(board: Board) -> Cell:
    target = link(view="models", board=board.best.board)
    return Cell(f"All {len(board.results):,} models", link=target)


def _table(board: Board, troubles: _Troubles, store: Store) -> Table:
    shown = board.contenders[:_MOST_MODELS]
    columns = {
        "rank": [_rank(result) for result in shown],
        "model": [model(result, _labels(result, board, troubles)) for result in shown],
    }
    if board.has_mixed_contexts:
        columns["context"] = [counted(result.context) for result in shown]
    columns |= _task_scores(shown) if board.best.is_task else _text_scores(shown)
    if len(shown) > 1:
        columns |= _differences(shown, store)
    headers = [
        Cell(title, is_name=cells[0].is_name, style=cells[0].style)
        for title, cells in columns.items()
    ]
    to_all = _link_to_all(board) if len(board.results) > len(shown) else None
    rows = list(zip(*columns.values(), strict=True))
    return Table(headers, rows, title=short(board.title), note=_note(board, shown), link=to_all)


def _rank(result: RankedResult) -> Cell:
    text = f"{result.rank}=" if result.is_tied else str(result.rank or "–")
    return Cell(text, style="rank", value=result.rank)


def _labels(result: RankedResult, board: Board, troubles: _Troubles) -> str:
    """Lists its tags and, if it stands for its series, how the later checkpoints do."""
    tags = result.tags or ()
    series = next((series for series in board.series if series[0] is result), [result])
    if len(board.series) == 1:
        return listed("regressed" if troubles.has_regressed(result) else "", *tags)
    if len(series) == 1:
        return listed(*troubles.of(series), *tags)
    label = f"best of {len(series):,} checkpoints"
    last = max(series, key=lambda checkpoint: checkpoint.step or 0)
    if last is result:
        label += ", and the last scored"
    else:
        score = percent(last.answers.acc.value) if last.is_task else number(last.bpb.value, 4)
        label += f"; the last scored, step {last.step}, has {noted(score, marks_of(last))}"
    return listed("; ".join([label, *troubles.of(series)]), *tags)


def _has_several_tokenizers(results: Sequence[Result]) -> bool:
    return len({result.tokenizer_fingerprint for result in results}) > 1


def _text_scores(results: Sequence[Result]) -> _Columns:
    columns = {
        "bits/byte": [figure(result.bpb.value, 4, "strong") for result in results],
        "perplexity": [figure(result.ppl.value, 2) for result in results],
    }
    if _has_several_tokenizers(results):
        columns["bytes/token"] = [
            figure(result.bytes / (result.tokens or 1), 2) for result in results
        ]
    return columns


def _task_scores(results: Sequence[Result]) -> _Columns:
    def share(estimate: Interval) -> Cell:
        return Cell(percent(estimate.value), value=estimate.value)

    return {
        "accuracy": [with_interval(result.answers.acc, percent, "strong") for result in results],
        "normalized": [share(result.answers.acc_norm) for result in results],
        "answer share": [share(result.answers.answer_share) for result in results],
    }


def _differences(results: Sequence[RankedResult], store: Store) -> _Columns:
    """Compares each result with the first."""
    best, *others = results
    comparisons = [_compare(best, other, store) for other in others]

    def column(measure: str) -> list[Cell]:
        return [Cell(), *(_difference(comparison, measure) for comparison in comparisons)]

    if best.is_task:
        title, measure = "accuracy against the first", "acc_delta"
    else:
        title, measure = "bits/byte above the first", "bpb_delta"
    estimates = [one.estimates[measure] if one else Interval() for one in comparisons]
    columns = {title: column(measure), "": _bars([Interval(0), *estimates])}
    if not best.is_task and any(one and one.paired.ppl_ratio.value for one in comparisons):
        columns["ppl ratio"] = column("ppl_ratio")
    return columns


def _compare(best: RankedResult, other: RankedResult, store: Store) -> Comparison | None:
    try:
        return compare_results(best, other, store)
    except (InputError, StoreError):  # the view of the two says why
        return None


def _difference(comparison: Comparison | None, measure: str) -> Cell:
    if comparison is None:
        return Cell()
    cell = measured(comparison.estimates[measure], measure)
    return cell if cell.value is None else replace(cell, link=link_to_pair(comparison))


def _bars(estimates: list[Interval]) -> list[Cell]:
    """Draws the intervals on one scale, which includes 0."""
    known = [0, *(end for estimate in estimates for end in estimate if end is not None)]
    least = min(known)
    width = max(known) - least or 1

    def bar(estimate: Interval) -> Cell:
        if estimate.value is None:
            return Cell(style="bar")
        places = {"at": estimate.value, "low": estimate.low, "high": estimate.high, "zero": 0}
        shares = {name: (at - least) / width for name, at in places.items() if at is not None}
        return Cell(style="bar", bar=shares)

    return [bar(estimate) for estimate in estimates]


def _note(board: Board, shown: Sequence[Result]) -> str:
    best = board.best
    notes = ["Higher is better." if best.is_task else "Lower is better."]
    if best.answers.chance:
        notes.append(f"Guessing would get {percent(best.answers.chance)}.")
    if len(board.contenders) < len(board.results):
        notes.append("Each series is shown by its best checkpoint.")
    if _has_several_tokenizers(shown) and not best.is_task:
        notes.append("Their tokens differ, so compare bits per byte, and not perplexities.")
    if any(result.is_sample for result in shown):
        notes.append(
            "A sample's figures are estimates, and its intervals include the error from that."
        )
    notes += outdated_notes(shown)
    doubts = [
        f"{short(result.model)}: {doubt}"
        for result in board.results
        for doubt in doubts_about(result)
    ]
    return " ".join(notes + doubts[:_MOST_DOUBTS])
