"""Chooses the findings that results lead with: of suites, recipes, sweeps and leaderboards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.boards import RESULT_NAMES, Board, boards_of
from ray_eval.analysis.recipes import has_seeds, recipes_in
from ray_eval.analysis.scores import Score
from ray_eval.analysis.standings import Ranker, suite_boards
from ray_eval.analysis.sweeps import sweeps_in
from ray_eval.report.blocks import Finding, quote
from ray_eval.report.formats import plural
from ray_eval.report.standings import (
    leaderboard_finding,
    no_score,
    place_of,
    recipes_finding,
    suite_finding,
)
from ray_eval.report.sweeps import sweep_finding
from ray_eval.spec.job import Watch
from ray_eval.store.recipes import IS_OF_TRAINING, RUN, with_recipes
from ray_eval.store.records import Result
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite

MOST_LEADERBOARDS = 12


class Headline(NamedTuple):
    finding: Finding
    board: Board | None = None


def findings_on(
    results: Sequence[Result],
    index: pl.DataFrame,
    suites: Sequence[ResolvedSuite],
    min_change: float | None,
    store: Store,
) -> list[Finding]:
    """Ranks these results. Reports the first board, and others that have several models."""
    names = [(result.evaluation_id, result.model, result.corpus) for result in results]
    wanted = pl.DataFrame(names, dict.fromkeys(RESULT_NAMES, pl.String), orient="row")
    rows = _with_other_recipes(with_recipes(index), wanted)
    own = set(names)
    boards = [
        board
        for board in boards_of(rows)
        if any((one.evaluation_id, one.model, one.corpus) in own for one in board.results)
    ]
    shown = boards[:1] + [board for board in boards[1:] if len(board.results) > 1]
    found = headlines_of(shown[:MOST_LEADERBOARDS], boards, rows, suites, min_change, store)
    return [headline.finding for headline in found]


def headlines_of(
    shown: Sequence[Board],
    boards: Sequence[Board],
    index: pl.DataFrame,
    suites: Sequence[ResolvedSuite],
    min_change: float | None,
    store: Store,
) -> list[Headline]:
    """Takes the boards to report, and all that these rows of the index make."""
    ranker = Ranker(index)
    sweeps = sweeps_in(result for board in boards for result in board.results)
    swept = {result.evaluation_id for results in sweeps for result in results}
    of_sweeps = list(map(Headline, _of_sweeps(sweeps, min_change, store)))
    of_boards = [
        Headline(_of_board(board, boards, ranker, store), board)
        for board in shown
        if len(board.results) > 1 or board.best.evaluation_id not in swept
    ]
    # A sweep leads unless it is of only some of the first board's models.
    models = {results[0].model for results in sweeps}
    is_sweep = all(one.model in models for board in shown[:1] for one in board.results)
    of_corpora = [*of_sweeps, *of_boards] if is_sweep else [*of_boards, *of_sweeps]
    return [*map(Headline, _of_suites(index, suites, ranker, store)), *of_corpora]


def _last_min_change(store: Store) -> float:
    """Returns that of the store's last run, for a reader that has no job."""
    with naming_damage(store):
        runs = scan(store, "runs").drop_nulls("min_change").sort("started_at").collect()
    return float(runs["min_change"][-1]) if len(runs) else Watch().min_change


def _with_other_recipes(index: pl.DataFrame, wanted: pl.DataFrame) -> pl.DataFrame:
    """Returns the wanted rows and, where the store has seeds, the runs to rank them among.

    Those are of their own recipes, and of the recipes that have the step at which one of them ends.
    """
    index = index.with_row_index("row")
    own = index.join(wanted, RESULT_NAMES, "semi")
    text = ["corpus", "corpus_fingerprint"]
    ends = own.filter(IS_OF_TRAINING, pl.col("step").eq_missing(pl.max("step").over(RUN, *text)))
    at_ends = index.filter(IS_OF_TRAINING).join(ends, [*text, "step"], "semi", nulls_equal=True)
    runs = index.join(at_ends, [*text, "recipe"], "semi")
    seeded = runs.filter(RUN.n_unique().over("recipe", "step", *text) > 1)
    rows = pl.concat([own, runs.join(seeded, text, "semi")])
    return rows.unique("row").sort("row").drop("row")


def _of_board(board: Board, boards: Sequence[Board], ranker: Ranker, store: Store) -> Finding:
    place = place_of(board, boards)
    recipes = recipes_in(Score((result,)) for result in board.results if result.rank)
    if not has_seeds(recipes):
        return leaderboard_finding(board, place, store)
    return recipes_finding(ranker.recipes(recipes), place, board.title, store)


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
        recipes = recipes_in(board.scores)
        if not has_seeds(recipes):
            yield suite_finding(board, place, title, store)
            continue
        finding = recipes_finding(ranker.recipes(recipes), place, title, store)
        unscored = [no_score(board.unscored)] if board.unscored else []
        yield replace(finding, sentences=[*finding.sentences, *unscored])


def _of_sweeps(
    sweeps: Sequence[list[Result]], min_change: float | None, store: Store
) -> list[Finding]:
    if not sweeps:
        return []
    if min_change is None:
        min_change = _last_min_change(store)
    findings = [sweep_finding(one, min_change, store) for one in sweeps[:MOST_LEADERBOARDS]]
    rest = len(sweeps) - len(findings)
    if rest:
        more = f"{plural(rest, 'more sweep')} not shown."
        findings[-1] = replace(findings[-1], sentences=[*findings[-1].sentences, more])
    return findings
