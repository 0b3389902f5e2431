"""The store as the page's sections see it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl

from ray_eval.analysis.boards import Board, boards_of
from ray_eval.analysis.tables import Tables
from ray_eval.report.page.parts import short
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row, Store
from ray_eval.store.views import cut_of, marked

MOST_BOARDS = 12
MOST_ROWS = 200


class Selection:
    def __init__(self, store: Store) -> None:
        self.store, self.tables = store, Tables(store)
        self.rows = functools.cache(store.rows)
        self._index = indexed_results(store)
        self.results = self._index.drop("group_nll", "group_bytes").to_dicts()
        self.by_id = {row["evaluation_id"]: row for row in self.results}
        self.every_board = boards_of(self._index)
        self.changes = self.tables.changes.collect()

    @functools.cached_property
    def newest(self) -> pl.DataFrame:
        """The last step of each series, and every model that is in none."""
        last = pl.col("step").max().over("series", "corpus", *views.CUT)
        is_alone = pl.col("series").is_null() | pl.col("step").is_null()
        return views.latest(self._index).filter(is_alone | (pl.col("step") == last))

    @functools.cached_property
    def boards(self) -> list[Board]:
        """Those that are shown. One model's further protocols are left to the section on those."""
        boards: list[Board] = []
        seen: set[tuple[str, str]] = set()
        for board in self.every_board:
            names = {(row["model"], row["corpus"]) for row in board.rows}
            if len(board.rows) > 1 or not names <= seen:
                seen |= names
                boards.append(board)
        return boards[:MOST_BOARDS]


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def title_of(row: Row, column: str = "model") -> str:
    return f"{marked(short(row[column]), row)} · {short(row['corpus'])} · {cut_of(row)}"
