"""Reads the store once for all of the page's sections, and chooses what they show."""

import functools
import itertools
from collections.abc import Iterable
from typing import TypeVar

import polars as pl

from ray_eval.analysis.boards import Board, boards_of
from ray_eval.analysis.tables import Tables
from ray_eval.core.groups import grouped
from ray_eval.report.headlines import MOST_LEADERBOARDS
from ray_eval.report.stored.weights import NewestWeights
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.recipes import with_recipes
from ray_eval.store.records import ViewedResult
from ray_eval.store.store import Store
from ray_eval.store.suites import stored_suites

MOST_ROWS = 200

_T = TypeVar("_T")


class Selection:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.tables = Tables(store)
        self.rows = functools.cache(store.rows)
        self.index = with_recipes(indexed_results(store))
        self.results = ViewedResult.from_frame(self.index.drop("^group_.*$"))
        self.by_id = {result.evaluation_id: result for result in self.results}
        self.suites = stored_suites(store)
        self.changes = self.tables.changes.collect()

    @functools.cached_property
    def runs(self) -> pl.DataFrame:
        return self.tables.runs.collect()

    @functools.cached_property
    def every_board(self) -> list[Board]:
        return boards_of(self.index)

    @functools.cached_property
    def newest(self) -> pl.DataFrame:
        """Returns the index's rows of each series' last step, and of every model in no series."""
        last = pl.col("step").max().over("series", "corpus", *views.CUT)
        is_alone = pl.col("series").is_null() | pl.col("step").is_null()
        return views.latest(self.index).filter(is_alone | (pl.col("step") == last))

    @functools.cached_property
    def last_judged(self) -> pl.DataFrame:
        """Returns the last verdict on each candidate, the oldest first.

        It goes by names, since a sample of a corpus has other ids than the whole.
        """
        judged = self.tables.comparisons.filter(pl.col("verdict").is_not_null())
        names = "reference", "candidate", "corpus"
        settings = "protocol", "context", "stride", "engine", "dtype"
        options = pl.col("engine_options").fill_null("{}")
        # A pair that is judged again keeps the time at which it was scored.
        judged = judged.join(self.tables.runs.select("run_id", "started_at"), "run_id", "left")
        time = pl.coalesce("started_at", "created_at")
        last = judged.filter(time == time.max().over(*names, *settings, options))
        return last.sort(time, "created_at").collect()

    @functools.cached_property
    def weights(self) -> NewestWeights:
        return NewestWeights(self.tables, self.index, self.by_id)

    @functools.cached_property
    def boards(self) -> list[Board]:
        """Returns the boards to show. A lone model's further protocols are left to the sweeps."""
        boards = []
        seen: set[tuple[str, str]] = set()
        for board in self.every_board:
            names = {(result.model, result.corpus_fingerprint) for result in board.results}
            if len(board.results) > 1 or not names <= seen:
                seen |= names
                boards.append(board)
        return boards[:MOST_LEADERBOARDS]

    @functools.cached_property
    def colours(self) -> dict[str, int]:
        """Gives each run and model, by name, the number of its colour in every chart.

        Colours repeat, so the first go to one run of each recipe, and to the best models.
        """
        ranked = [result for board in self.every_board for result in board.results]
        results = [*ranked, *self.results]
        steps = [result for result in results if result.series and result.step is not None]
        recipes = grouped(steps, lambda result: result.recipe or result.run)
        names = interleaved(dict.fromkeys(result.run for result in own) for own in recipes)
        names += [result.run for result in results]
        names += [result.model for result in results]
        return {name: number for number, name in enumerate(dict.fromkeys(names))}

    def colour_on(self, board: Board, result: ViewedResult) -> int:
        """A contender stands for its run, unless the board has no other run."""
        return self.colours[result.run if len(board.series) > 1 else result.model]


def interleaved(lists: Iterable[Iterable[_T]]) -> list[_T]:
    """Takes the first item of each list, then the second of each, and so on."""
    return [item for turn in itertools.zip_longest(*lists) for item in turn if item is not None]
