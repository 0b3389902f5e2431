"""Ranks recipes, and models on suites, from the grouped sums of the index."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ray_eval.analysis.recipes import Recipe, Side, Step, step_to_rank_at
from ray_eval.analysis.scores import Score, comparable_groups, suite_scores
from ray_eval.stats.intervals import Floats
from ray_eval.stats.paired import ALPHA
from ray_eval.stats.ranking import GROUPS
from ray_eval.stats.runs import Contrast, Sums, Variance, seed_variance
from ray_eval.store import views
from ray_eval.store.records import ViewedResult
from ray_eval.store.schemas import SUITES
from ray_eval.store.suites import ResolvedSuite

_GROUPED = {"bpb": "group_nll", "acc": "group_nll", "acc_norm": "group_norm"}


class Standing(NamedTuple):
    side: Side
    rank: int
    is_tied: bool


class RecipeRanking(NamedTuple):
    step: Step
    standings: list[Standing]  # the best comes first
    recipes: list[Recipe]
    """Includes those that have no result at the step."""


class Ranker:
    def __init__(self, index: pl.DataFrame) -> None:
        self._index = index
        self._rows = {key: row for row, key in enumerate(index["evaluation_id"])}
        self._sums = functools.cache(self._read_sums)

    def recipes(self, recipes: list[Recipe]) -> RecipeRanking:
        step = step_to_rank_at(recipes)
        at_step = list(filter(None, (recipe.at(step) for recipe in recipes)))
        return RecipeRanking(step, self.standings(at_step), recipes)

    def standings(self, contenders: Sequence[Side]) -> list[Standing]:
        """Each shares the rank of the last that began one, unless it is significantly worse."""
        ordered = sorted(contenders, key=lambda one: (one.worseness, one.name))
        pairs = len(ordered) * (len(ordered) - 1) // 2
        of_a_run = seed_variance(one.values for one in ordered)
        ranks = [1]
        for number, side in enumerate(ordered[1:], 2):
            best = ordered[ranks[-1] - 1]
            is_tied = self._are_tied(best, side, of_a_run, ALPHA / pairs)
            ranks.append(ranks[-1] if is_tied else number)
        shared = {rank for number, rank in enumerate(ranks, 1) if rank != number}
        return [Standing(one, n, n in shared) for one, n in zip(ordered, ranks, strict=False)]

    def _are_tied(self, a: Side, b: Side, of_a_run: Variance | None, alpha: float) -> bool:
        """Where nothing can be tested, only equal values tie."""
        contrast = self._contrast(a, b)
        if not (a.is_of_training and b.is_of_training):
            of_a_run = None
        p = replace(contrast, of_other_runs=of_a_run).p_value if contrast else None
        return a.value == b.value if p is None else p >= alpha

    def _contrast(self, a: Side, b: Side) -> Contrast | None:
        """Returns None if the sums of a result are damaged."""
        score = b.scores[0]
        members = []
        for number, (result, measure) in enumerate(zip(score.results, score.measures, strict=True)):
            ids = [one.results[number].evaluation_id for one in (*a.scores, *b.scores)]
            sums = np.stack([self._sums(key, measure) for key in ids], 1)
            if np.isnan(sums).any():
                return None
            sums = sums[:, :, sums[1].any(0)]
            count = len(a.scores)
            contrast = Contrast.of(Sums(*sums[:, :count]), Sums(*sums[:, count:]))
            if not result.is_task:
                members.append(contrast.rescaled(0, np.log(2)))
                continue
            mistakes_by_chance = 1 - score.floor_of(result)
            members.append(contrast.of_answers(result.documents).rescaled(mistakes_by_chance, 0))
        return Contrast.mean(members, score.sources)

    def _read_sums(self, evaluation_id: str, measure: str) -> Floats:
        """Returns the totals and the sizes, with a 0 for each group that is empty."""
        padded = np.zeros((2, GROUPS))
        for sums, column in zip(padded, (_GROUPED[measure], "group_bytes"), strict=True):
            stored = self._index[column][self._rows[evaluation_id]]
            stored = [np.nan] if stored is None else stored.to_numpy()
            sums[: len(stored)] = stored
        return padded


@dataclass(frozen=True)
class SuiteBoard:
    """Holds the models that were scored on a suite with the same windows."""

    suite: ResolvedSuite
    standings: list[Standing]  # the best comes first
    unscored: list[Score]

    @property
    def scores(self) -> list[Score]:
        return [standing.side.scores[0] for standing in self.standings]

    @property
    def contenders(self) -> list[Standing]:
        """Returns the best checkpoint of each series, or all of them if there is one series."""
        best: dict[object, Standing] = {}
        for number, (standing, score) in enumerate(zip(self.standings, self.scores, strict=True)):
            best.setdefault(number if score.first.step is None else score.first.run, standing)
        return list(best.values()) if len(best) > 1 else self.standings


def suite_boards(index: pl.DataFrame, suites: Sequence[ResolvedSuite]) -> list[SuiteBoard]:
    """Ranks rows of the index. The models that lack a member are on a suite's largest board."""
    if not suites:
        return []
    corpora = [member.corpus for suite in suites for member in suite.members]
    rows = views.latest(index.filter(pl.col("corpus").is_in(corpora)))
    results = ViewedResult.from_frame(rows.drop("^group_.*$"))
    ranker = Ranker(rows)
    boards = []
    for suite in suites:
        scores = suite_scores(results, suite)
        unscored = [score for score in scores if score.missing]
        groups = sorted(comparable_groups(scores), key=len, reverse=True)
        if unscored and not groups:
            groups = [[]]
        for group in groups:
            alone = [Side.alone(score) for score in group]
            boards.append(SuiteBoard(suite, ranker.standings(alone), unscored))
            unscored = []
    return boards


def suites_view(boards: Sequence[SuiteBoard]) -> pl.DataFrame:
    rows = []
    for number, board in enumerate(boards, 1):
        ranks = [{"rank": one.rank, "is_tied": one.is_tied} for one in board.standings]
        ranks += [{"is_tied": False}] * len(board.unscored)
        for score, rank in zip([*board.scores, *board.unscored], ranks, strict=True):
            members = {
                "board": number,
                "suite": score.name,
                "members": [member.corpus for member in board.suite.members],
                "missing": score.missing,
                "member_ids": [result.evaluation_id for result in score.results],
            }
            rows.append(score.as_result().to_row() | members | rank)
    return pl.DataFrame(rows, SUITES)
