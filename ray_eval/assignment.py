"""What workers need to know of an evaluation, and where its shards go."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa
from numpy.typing import NDArray

from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.base import Engine, Scores, Window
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
        return digest([self.corpus.key, self.shard_tokens, self.versions])[:16]

    @property
    def spent_folders(self) -> list[str]:
        """Where the shards are that its end makes needless."""
        return _shard_roots(self.evaluation_id, self.keep_tokens)

    def left(self, store: Store, plan: Plan) -> set[Shard]:
        committed = store.committed(self.folder)
        return {shard for shard in plan.shards if shard.name not in committed}

    def asker(self, store: Store, shard: Shard, windows: list[Window]) -> Ask:
        return lambda engine, some: engine.score(windows[some])

    def take(
        self, store: Store, shard: Shard, windows: list[Window], scores: list[Scores]
    ) -> dict[str, NDArray[Any]]:
        """Deals with the scores beyond log-probs. Returns those that the shard should list."""
        return {}

    def conclude(self, store: Store, shards: Iterator[list[pa.Table]]) -> None:
        """Makes what it gives beyond the evaluation's own tables."""

    def is_concluded(self, store: Store) -> bool:
        return True


def generation(replaces: datetime | None) -> str:
    return f"after-{replaces:%Y%m%d-%H%M%S-%f}" if replaces else "first"


def discard_leftovers(store: Store, row: Row) -> None:
    """A job that was killed just after it wrote a result or comparison has left its shards."""
    key = row.get("comparison_id") or row["evaluation_id"]
    for root in _shard_roots(key, row.get("has_tokens", False)):
        store.discard_shards(f"{root}/{generation(None)}")


def _shard_roots(key: str, has_tokens: bool) -> list[str]:
    return [f"shards/{key}", f"shards/{key}-tokens"] if has_tokens else [f"shards/{key}"]
