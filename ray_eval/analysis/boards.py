"""Leaderboards, and who stands against whom on each."""

import functools
from dataclasses import dataclass

import polars as pl

from ray_eval.store import views
from ray_eval.store.store import Row
from ray_eval.store.views import cut_of

_NAMES = "evaluation_id", "model", "corpus"


@dataclass(frozen=True)
class Board:
    rows: list[Row]
    """Of `results`, with the columns of `leaderboard`. The best comes first."""

    @property
    def title(self) -> str:
        best = self.rows[0]
        mark = " · earlier text" if best["is_earlier_text"] else ""
        return f"{best['corpus']} · {cut_of(best)}{mark}"

    @functools.cached_property
    def runs(self) -> list[list[Row]]:
        """The checkpoints of each series, and each model that is in none. The best comes first."""
        found: dict[object, list[Row]] = {}
        for number, row in enumerate(self.rows):
            is_step = row["series"] and row["step"] is not None
            key = (row["series"], row["engine"], row["dtype"]) if is_step else number
            found.setdefault(key, []).append(row)
        return list(found.values())

    @property
    def contenders(self) -> list[Row]:
        """The best checkpoint of each series, or all of them where there is only one series."""
        return [run[0] for run in self.runs] if len(self.runs) > 1 else self.rows


def boards_of(results: pl.DataFrame) -> list[Board]:
    """From rows of the index. Those on current text come first, and then the fullest."""
    rows = results.drop("group_nll", "group_bytes").iter_rows(named=True)
    whole = {tuple(row[name] for name in _NAMES): row for row in rows}
    boards = [
        Board([whole[tuple(row[name] for name in _NAMES)] | row for row in ranked.to_dicts()])
        for ranked in views.leaderboard(results).partition_by("board")
    ]
    return sorted(boards, key=lambda board: (board.rows[0]["is_earlier_text"], -len(board.rows)))
