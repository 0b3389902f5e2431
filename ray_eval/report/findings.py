"""A leaderboard or a comparison in a sentence or two, for the terminal and the page."""

from collections.abc import Callable, Sequence

from ray_eval.analysis.boards import Board
from ray_eval.analysis.compare import compare_results
from ray_eval.core.errors import InputError
from ray_eval.report.blocks import number, percent
from ray_eval.report.measures import MEASURES
from ray_eval.stats.paired import ALPHA
from ray_eval.store.files import StoreError
from ray_eval.store.store import Row, Store, is_task
from ray_eval.store.views import cut_of, marked

_GAINS: dict[str, Callable[[float], float]] = {
    "acc_delta": lambda change: change,
    "bpb_delta": lambda change: -change,
    "ppl_ratio": lambda ratio: 1 - ratio,
}


def finding(board: Board, among: Sequence[Board], store: Store) -> list[str]:
    """Sentences on which model is best, by how much, and whether that is beyond chance."""
    best, *others = [row for row in board.contenders if row["rank"]] or board.rows[:1]
    name, corpus = marked(best["model"], best), best["corpus"]
    if len({cut_of(other.rows[0]) for other in among if other.rows[0]["corpus"] == corpus}) > 1:
        corpus += f" ({cut_of(best)})"
    if not best["rank"]:
        return [f"On {corpus}, no model has a score that can be ranked."]
    if not others:
        return [f"On {corpus}, {name} has {_score(best)}{_own_interval(best)}."]
    try:
        paired = compare_results(others[0], best, store)
    except (InputError, StoreError) as error:
        return [f"On {corpus}, {name} ranks first, with {_score(best)}.", str(error)]
    p = paired["acc_p_value" if is_task(best) else "p_value"]
    is_sure = p is not None and p < ALPHA
    standing = "is best" if is_sure and others[0]["rank"] > 1 else "ranks first"
    return [
        f"On {corpus}, {name} {standing}, with {_score(best)}: {_lead(paired, others[0], board)}.",
        _sureness(p, others[0], board),
    ]


def finding_of_pair(paired: Row, a: str, b: str) -> str:
    """Whether B is better than A, from a row of `compare`. The page's scripts say the same."""
    measure = next((name for name in _GAINS if paired[name] is not None), None)
    if not measure:
        return "The difference is too large to give as a number."
    p = paired["acc_p_value" if is_task(paired) else "p_value"]
    is_sure, (title, form) = p is not None and p < ALPHA, MEASURES[measure]
    way = "better" if _GAINS[measure](paired[measure]) > 0 else "worse"
    told = f"{b} {f'is {way} than' if is_sure else 'cannot be told from'} {a}"
    told += f"{' by accuracy' * is_task(paired)}: the {title} is {form(paired[measure])}"
    low, high = paired[f"{measure}_low"], paired[f"{measure}_high"]
    if None not in (low, high):
        told += f" (95% paired interval {form(low)} to {form(high)})"
    if p is None:
        return f"{told}. There is too little text for an interval."
    return f"{told}. That is {'beyond' if is_sure else 'within'} chance."


def _score(row: Row) -> str:
    if is_task(row):
        return f"an accuracy of {percent(row['acc'])}"
    return f"{number(row['bpb'], 4)} bits per byte"


def _own_interval(row: Row) -> str:
    if is_task(row):
        return f" (95% interval {percent(row['acc_low'])} to {percent(row['acc_high'])})"
    if row["bpb_low"] is None:
        return ""
    return f" (95% interval {number(row['bpb_low'], 4)} to {number(row['bpb_high'], 4)})"


def _lead(paired: Row, second: Row, board: Board) -> str:
    measure, scale, digits, words = (
        ("acc_delta", 100, 2, "points higher") if is_task(second) else ("bpb_delta", -1, 4, "lower")
    )
    value, *ends = (paired[measure + end] for end in ("", "_low", "_high"))
    name = marked(second["model"], second)
    if len(board.runs) > 1 and len(board.runs[0]) > 1:
        name += ", the best outside its series"
    told = f"{number(scale * value + 0, digits)} {words} than {name}"
    if None in ends:
        return told
    low, high = (number(end + 0, digits) for end in sorted(scale * end for end in ends))
    return f"{told} (95% paired interval {low} to {high})"


def _sureness(p: float | None, second: Row, board: Board) -> str:
    if p is None:
        return "There is too little text to tell whether that is chance."
    if p >= ALPHA:
        return "That is within chance."
    if second["rank"] > 1:
        return "That is beyond chance."
    ranked = sum(bool(row["rank"]) for row in board.rows)
    return (
        "That is beyond chance for this pair alone, but a tie after correcting for all "
        f"{ranked:,} models."
    )
