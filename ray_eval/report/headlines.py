"""Chooses the findings that results lead with: of suites, recipes, sweeps and leaderboards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.boards import RESULT_NAMES, Board, boards_of
from ray_eval.analysis.recipes import has_seeds, recipes_in
from ray_eval.analysis.scores import Score
from ray_eval.analysis.standings import Ranker, suite_boards
from ray_eval.analysis.sweeps import measure_sweep, sweeps_in
from ray_eval.core.errors import InputError
from ray_eval.report.blocks import Finding, quote
from ray_eval.report.findings import leaderboard_finding, place_of
from ray_eval.report.standings import no_score, recipes_finding, suite_finding
from ray_eval.report.sweeps import sweep_finding
from ray_eval.spec.job import Watch
from ray_eval.store.files import StoreError
from ray_eval.store.recipes import with_recipes
from ray_eval.store.records import Result
from ray_eval.store.scanning import scan
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite

MOST_LEADERBOARDS = 12
_MOST_SWEEPS = 4


class Headline(NamedTuple):
    finding: Finding
    board: Board | None = None


def headlines(
    results: Sequence[Result],
    index: pl.DataFrame,
    suites: Sequence[ResolvedSuite],
    min_change: float,
    store: Store,
) -> list[Finding]:
    """Ranks these results alone. Reports the first board, and others that have several models."""
    names = [(result.evaluation_id, result.model, result.corpus) for result in results]
    wanted = pl.DataFrame(names, dict.fromkeys(RESULT_NAMES, pl.String), orient="row")
    rows = with_recipes(index).join(wanted, RESULT_NAMES, "semi", maintain_order="left")
    boards = boards_of(rows)
    shown = boards[:1] + [board for board in boards[1:] if len(board.results) > 1]
    found = headlines_of(shown[:MOST_LEADERBOARDS], boards, rows, suites, min_change, store)
    return [headline.finding for headline in found]


def headlines_of(
    shown: Sequence[Board],
    boards: Sequence[Board],
    index: pl.DataFrame,
    suites: Sequence[ResolvedSuite],
    min_change: float,
    store: Store,
) -> list[Headline]:
    """Takes the boards to report, and all that these rows of the index make."""
    ranker = Ranker(index)
    sweeps, swept = _of_sweeps(boards, min_change, store)
    of_boards = [
        Headline(_of_board(board, boards, ranker, store), board)
        for board in shown
        if len(board.results) > 1 or board.best.evaluation_id not in swept
    ]
    # A sweep leads unless it is of only some of the first board's models.
    is_sweep = all(one.model in swept.values() for board in shown[:1] for one in board.contenders)
    of_corpora = [*sweeps, *of_boards] if is_sweep else [*of_boards, *sweeps]
    return [*map(Headline, _of_suites(index, suites, ranker, store)), *of_corpora]


def last_min_change(store: Store) -> float:
    """Returns that of the store's last run, for a reader that has no job."""
    runs = scan(store, "runs").drop_nulls("min_change").sort("started_at").collect()
    return float(runs["min_change"][-1]) if len(runs) else Watch().min_change


def _of_board(board: Board, boards: Sequence[Board], ranker: Ranker, store: Store) -> Finding:
    scores = [Score((result,)) for result in board.results if result.rank]
    if not has_seeds(recipes_in(scores)):
        return leaderboard_finding(board, boards, store)
    return recipes_finding(ranker.recipes(scores), place_of(board, boards), board.title, store)


def _of_suites(
    index: pl.DataFrame, suites: Sequence[ResolvedSuite], ranker: Ranker, store: Store
) -> Iterator[Finding]:
    boards = suite_boards(index, suites)
    for board in boards[:MOST_LEADERBOARDS]:
        name = board.suite.name
        windows = ""
        if board.scores and sum(other.suite == board.suite for other in boards) > 1:
            windows = f" ({board.scores[0].first.protocol_label})"
        place = f"the suite {quote(name)}{windows}"
        title = f"The suite {name}{windows}"
        if not has_seeds(recipes_in(board.scores)):
            yield suite_finding(board, place, title, store)
            continue
        finding = recipes_finding(ranker.recipes(board.scores), place, title, store)
        unscored = [no_score(board.unscored)] if board.unscored else []
        yield replace(finding, sentences=[*finding.sentences, *unscored])


def _of_sweeps(
    boards: Sequence[Board], min_change: float, store: Store
) -> tuple[list[Headline], dict[str, str]]:
    """Also returns the model of each result that is in a sweep, by its id."""
    found: list[Headline] = []
    swept: dict[str, str] = {}
    for results in sweeps_in(result for board in boards for result in board.results):
        try:
            if len(found) < _MOST_SWEEPS:
                sweep = measure_sweep(results, min_change, store)
                found.append(Headline(sweep_finding(sweep, min_change)))
        except (InputError, StoreError):  # each context then has a leaderboard's finding
            continue
        swept |= {result.evaluation_id: result.model for result in results}
    return found, swept
