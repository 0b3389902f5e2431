"""Groups results into leaderboards, and says who stands against whom on each."""

import functools
from dataclasses import dataclass

import polars as pl

from ray_eval.store import views
from ray_eval.store.records import ViewedResult

RESULT_NAMES = ["evaluation_id", "model", "corpus"]


@dataclass(frozen=True, kw_only=True)
class RankedResult(ViewedResult):
    board: int
    rank: int | None
    is_tied: bool


@dataclass(frozen=True)
class Board:
    results: list[RankedResult]  # the best comes first

    @property
    def best(self) -> RankedResult:
        return self.results[0]

    @property
    def title(self) -> str:
        title = f"{self.best.corpus} · {self.best.protocol_label}"
        return f"{title} · earlier text" if self.best.is_earlier_text else title

    @functools.cached_property
    def series(self) -> list[list[RankedResult]]:
        """Groups the checkpoints of each series, best first. A model in none is its own group."""
        groups: dict[object, list[RankedResult]] = {}
        for number, result in enumerate(self.results):
            is_checkpoint = result.series and result.step is not None
            key = (result.series, result.engine, result.dtype) if is_checkpoint else number
            groups.setdefault(key, []).append(result)
        return list(groups.values())

    @property
    def contenders(self) -> list[RankedResult]:
        """Returns the best checkpoint of each series, or all of them if there is one series."""
        if len(self.series) == 1:
            return self.results
        return [checkpoints[0] for checkpoints in self.series]


def boards_of(index: pl.DataFrame) -> list[Board]:
    """Ranks rows of the index. Boards on current text come first, and among those the largest."""
    ranks = views.leaderboard(index).select(*RESULT_NAMES, "board", "rank", "is_tied")
    ranked = ranks.join(index.drop("group_nll", "group_bytes"), RESULT_NAMES, maintain_order="left")
    boards = [Board(RankedResult.from_frame(rows)) for rows in ranked.partition_by("board")]
    return sorted(boards, key=lambda board: (board.best.is_earlier_text, -len(board.results)))
