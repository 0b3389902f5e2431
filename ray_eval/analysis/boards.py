"""Groups results into leaderboards, and says who stands against whom on each."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass, replace

import polars as pl

from ray_eval.store import views
from ray_eval.store.identity import scorer_of
from ray_eval.store.records import Result, ViewedResult, protocol_label

RESULT_NAMES = ["evaluation_id", "model", "corpus"]


@dataclass(frozen=True, kw_only=True)
class RankedResult(ViewedResult):
    board: int
    rank: int | None
    is_tied: bool


@dataclass(frozen=True)
class Board:
    results: list[RankedResult]  # the best comes first
    detail: str = ""
    """What sets it apart from the boards on other text of the same name."""

    @property
    def best(self) -> RankedResult:
        return self.results[0]

    @property
    def has_mixed_contexts(self) -> bool:
        return len({result.context for result in self.results}) > 1

    @property
    def protocol_label(self) -> str:
        best = self.best
        if not self.has_mixed_contexts:
            return best.protocol_label
        is_one_stride = len({result.stride for result in self.results}) == 1
        return protocol_label(
            f"{best.protocol}, each model's own context",
            stride=best.stride if is_one_stride else None,
            max_documents=best.max_documents,
        )

    @property
    def title(self) -> str:
        parts = [self.best.corpus, self.detail, self.protocol_label]
        if self.best.is_earlier_text:
            parts.append("earlier text")
        return " · ".join(filter(None, parts))

    @functools.cached_property
    def series(self) -> list[list[RankedResult]]:
        """Groups the checkpoints of each series, best first. A model in none is its own group."""
        groups: dict[object, list[RankedResult]] = {}
        for number, result in enumerate(self.results):
            is_checkpoint = result.series and result.step is not None
            key = (result.series, *scorer_of(result)) if is_checkpoint else number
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
    ranked = ranks.join(index.drop("^group_.*$"), RESULT_NAMES, maintain_order="left")
    boards = [Board(RankedResult.from_frame(rows)) for rows in ranked.partition_by("board")]
    return _told_apart(sorted(boards, key=_importance))


def _importance(board: Board) -> tuple[bool, int, bool]:
    best = board.best
    options = json.loads(best.corpus_options or "{}")
    is_trial = best.max_documents or options.keys() & {"sample", "sample_per_domain"}
    return best.is_earlier_text, -len(board.results), bool(is_trial)


def _told_apart(boards: list[Board]) -> list[Board]:
    """Gives boards that would have one title the settings in which their corpora differ."""
    namesakes = defaultdict(list)
    for board in boards:
        namesakes[board.title].append(_corpus_settings(board.best))
    told = []
    for board in boards:
        differences = [
            f"{key} {value}"
            for key, value in _corpus_settings(board.best).items()
            if value and any(other.get(key) != value for other in namesakes[board.title])
        ]
        told.append(replace(board, detail=", ".join(differences)))
    return told


def _corpus_settings(result: Result) -> dict[str, object]:
    fields = {name: getattr(result, name) for name in ("text_field", "id_field", "domain_field")}
    options: dict[str, object] = json.loads(result.corpus_options or "{}")
    return {"from": result.corpus_source} | fields | options
