"""Who leads on each text, and how far the others are behind."""

import itertools

from ray_eval.analysis.boards import Board
from ray_eval.analysis.compare import compare_results
from ray_eval.core.errors import InputError
from ray_eval.report.blocks import number, one_line, percent
from ray_eval.report.findings import finding
from ray_eval.report.page.parts import (
    Cell,
    Section,
    Table,
    bars,
    estimate,
    link,
    link_to_pair,
    model,
    short,
)
from ray_eval.report.page.selection import Selection
from ray_eval.report.warnings import doubts_about
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Row, Store, is_sample, is_task
from ray_eval.store.views import marked

_SHOWN = 10
_MOST_DOUBTS = 5
_OF_SAMPLES = "A sample's figures are estimates, and its intervals include the error from that."
_OF_TOKENIZERS = "Their tokens differ, so compare bits per byte, and not perplexities."


def leaderboards(selection: Selection) -> Section:
    lead = (
        "Differences are paired with the first model, document by document, with 95% intervals. "
        "A tie (=) means that a paired test cannot tell a model from the first of its rank, after "
        "correcting for the number of models."
    )
    if more := len(selection.every_board) - len(selection.boards):
        lead += f" Models has {more:,} more leaderboard{'s' * (more > 1)}."
    boards = [_table(board, selection) for board in selection.boards]
    return Section("leaderboard", "Leaderboards", lead, boards)


def _table(board: Board, selection: Selection) -> Table:
    store = selection.store
    shown, best = board.contenders[:_SHOWN], board.rows[0]
    paired = [{}, *(_against(best, row, store) for row in shown[1:])]
    is_mixed = len({row["tokenizer_fingerprint"] for row in shown}) > 1 and not is_task(best)
    measure = "acc_delta" if is_task(best) else "bpb_delta"
    differences = ([one.get(measure + end) for end in ("", "_low", "_high")] for one in paired)
    columns: dict[str, list[Cell]] = {
        "rank": [
            Cell(f"{r['rank'] or '–'}{'=' * r['is_tied']}", "", "rank", r["rank"]) for r in shown
        ],
        "model": [model(row, note=_labels(row, board)) for row in shown],
    }
    columns |= _task_scores(shown) if is_task(best) else _text_scores(shown, is_mixed)
    if len(shown) > 1:
        title = "accuracy against the first" if is_task(best) else "bits/byte above the first"
        columns[title] = [_difference(one, measure) for one in paired]
        columns[""] = bars([(0, None, None), *itertools.islice(differences, 1, None)])
        if not is_task(best) and any(one.get("ppl_ratio") for one in paired):
            columns["ppl ratio"] = [_difference(one, "ppl_ratio") for one in paired]
    headers = [Cell(title, style=cells[0].style) for title, cells in columns.items()]

    notes = ["Higher is better." if is_task(best) else "Lower is better."]
    notes += [f"Guessing would get {percent(best['chance'])}."] if best["chance"] else []
    notes += ["Each series is shown by its best checkpoint."] * (
        len(board.contenders) < len(board.rows)
    )
    notes += [_OF_TOKENIZERS] * is_mixed + [_OF_SAMPLES] * any(map(is_sample, shown))
    doubts = (
        f"{short(r['model'])}: {doubt}"
        for r in board.rows
        for doubt in doubts_about(Result.from_row(r))
    )
    notes += itertools.islice(doubts, _MOST_DOUBTS)
    every = Cell(f"All {len(board.rows):,} models", link=link(view="models", board=best["board"]))
    return Table(
        short(board.title),
        headers,
        list(zip(*columns.values(), strict=True)),
        " ".join(notes),
        list(map(one_line, finding(board, selection.every_board, store))),
        every if len(board.rows) > len(shown) else None,
    )


def _against(best: Row, row: Row, store: Store) -> Row:
    try:
        return compare_results(best, row, store)
    except (InputError, StoreError):  # the view of the two says why
        return {}


def _difference(paired: Row, measure: str) -> Cell:
    if paired.get(measure) is None:
        return Cell("–" if paired else "")
    return estimate(paired, measure, link=link_to_pair(paired, "candidate"))


def _text_scores(rows: list[Row], is_mixed: bool) -> dict[str, list[Cell]]:
    columns = {
        "bits/byte": [Cell(number(r["bpb"], 4), "", "strong", r["bpb"]) for r in rows],
        "perplexity": [Cell(number(r["ppl"], 2), value=r["ppl"]) for r in rows],
    }
    sizes = (row["bytes"] / row["tokens"] for row in rows)
    return columns | (
        {"bytes/token": [Cell(f"{n:.2f}", value=n) for n in sizes]} if is_mixed else {}
    )


def _task_scores(rows: list[Row]) -> dict[str, list[Cell]]:
    ends = (f"{percent(r['acc_low'])} to {percent(r['acc_high'])}" for r in rows)
    return {
        "accuracy": [
            Cell(percent(r["acc"]), own, "strong", r["acc"])
            for r, own in zip(rows, ends, strict=True)
        ],
        "normalized": [Cell(percent(r["acc_norm"]), value=r["acc_norm"]) for r in rows],
        "answer share": [Cell(percent(r["answer_share"]), value=r["answer_share"]) for r in rows],
    }


def _labels(row: Row, board: Board) -> str:
    """Its tags and, if it stands for its series, how the newest checkpoint does."""
    labels = list(row["tags"])
    run = next((run for run in board.runs if run[0] is row), [row])
    if len(run) > 1 and len(board.runs) > 1:
        newest = max(run, key=lambda one: one["step"])
        score = percent(newest["acc"]) if is_task(row) else number(newest["bpb"], 4)
        other = f"; the newest, step {newest['step']}, has {marked(score, newest)}"
        told = ", and the newest" if newest is row else other
        labels.insert(0, f"best of {len(run):,} checkpoints{told}")
    return ", ".join(labels)
