"""What workers need to know of an evaluation, and where its shards go."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa
from numpy.typing import NDArray

from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.base import Engine, NoHead, Scores, Window
from ray_eval.errors import EvaluationError
from ray_eval.fingerprints import digest
from ray_eval.shards import Plan, Shard
from ray_eval.store.store import Row, Store
from ray_eval.windows import Windowing

Ask = Callable[[Engine, slice], list[Scores]]
"""Has an engine score some of a shard's windows."""


class BadScores(EvaluationError):
    """The engine's answer cannot be used, and asking again would not help."""


@dataclass(frozen=True)
class Assignment:
    """A plain evaluation. A gate's reference and candidates add to its steps."""

    evaluation_id: str
    corpus: TokenizedCorpus
    windowing: Windowing
    shard_tokens: int
    versions: dict[str, str]
    keep_tokens: bool
    replaces: datetime | None = None
    """When the stored result was made, if it has to be made again."""
    temperatures: tuple[float, ...] = ()
    """Those at which to measure the model's confidence, if that is wanted."""

    always_lists_tokens: ClassVar[bool] = False

    @property
    def key(self) -> str:
        """What a failure is a failure of."""
        return self.evaluation_id

    @cached_property
    def folder(self) -> str:
        """Shards that were made in different ways, or for an earlier result, never meet."""
        return f"{self.spent_folders[-1]}/{generation(self.replaces)}/{self.way}"

    @property
    def way(self) -> str:
        return digest([self.corpus.key, self.shard_tokens, self.versions, self.temperatures])[:16]

    @property
    def spent_folders(self) -> list[str]:
        """Where the shards are that its end makes needless."""
        return _shard_roots(self.evaluation_id, self.keep_tokens, bool(self.temperatures))

    def left(self, store: Store, plan: Plan) -> set[Shard]:
        committed = store.committed(self.folder)
        return {shard for shard in plan.shards if shard.name not in committed}

    def asker(self, store: Store, shard: Shard, windows: list[Window]) -> Ask:
        if not self.temperatures:
            return lambda engine, some: engine.score(windows[some])
        from ray_eval.engines.tempering import score_tempered

        def ask(engine: Engine, some: slice) -> list[Scores]:
            try:
                return score_tempered(engine, windows[some], self.temperatures)
            except NoHead:
                raise BadScores(
                    "vLLM gives only the targets' log-probs for this model or these options, and "
                    "confidence needs all the logits. Use --engine torch."
                ) from None

        return ask

    def take(
        self, store: Store, shard: Shard, windows: list[Window], scores: list[Scores]
    ) -> dict[str, NDArray[Any]]:
        """Deals with the scores beyond log-probs. Returns those that the shard should list."""
        return {}

    def conclude(self, store: Store, shards: Iterator[list[pa.Table]]) -> None:
        """Makes what it gives beyond the evaluation's own tables."""

    def is_concluded(self, store: Store) -> bool:
        return True


def holds_all(result: Row | None, keep_tokens: bool, temperatures: Iterable[float]) -> bool:
    """Whether a stored result has these optional outputs."""
    if result is None or (keep_tokens and not result["has_tokens"]):
        return False
    return set(temperatures) <= set(temperatures_in(result))


def temperatures_in(result: Row) -> list[float]:
    return list(json.loads(result.get("temperatures") or "[]"))


def generation(replaces: datetime | None) -> str:
    return f"after-{replaces:%Y%m%d-%H%M%S-%f}" if replaces else "first"


def discard_leftovers(store: Store, row: Row) -> None:
    """A job that was killed just after it wrote a result or comparison has left its shards."""
    key = row.get("comparison_id") or row["evaluation_id"]
    for root in _shard_roots(key, row.get("has_tokens", False), bool(row.get("temperatures"))):
        store.discard_shards(f"{root}/{generation(None)}")


def _shard_roots(key: str, has_tokens: bool, has_confidence: bool) -> list[str]:
    """Those of every choice among these outputs, and last that of all."""
    kinds = ["", "-tokens"][: 1 + has_tokens], ["", "-confidence"][: 1 + has_confidence]
    return [f"shards/{key}{one}{other}" for one in kinds[0] for other in kinds[1]]
