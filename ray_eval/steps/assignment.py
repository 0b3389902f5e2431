"""An evaluation that is under way: what its workers need to know, and what is left of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ray_eval.core.fingerprints import digest
from ray_eval.core.versions import Versions
from ray_eval.corpus.shards import Plan, Shard
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.base import Measure
from ray_eval.spec.windows import Windowing
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Row


@dataclass(frozen=True)
class Assignment:
    evaluation_id: str
    corpus: TokenizedCorpus
    windowing: Windowing
    shard_tokens: int
    versions: Versions
    measures: tuple[Measure, ...]
    shards: ShardFolder
    replaces: datetime | None
    """When the stored result was made, if it has to be made again."""

    def has_result(self) -> bool:
        """Another driver may have written it."""
        row = self.shards.store.result(self.evaluation_id)
        if row is None or row["created_at"] == self.replaces:
            return False
        return all(measure.is_in(row) for measure in self.measures)

    def unconcluded(self) -> list[Measure]:
        store = self.shards.store
        return [m for m in self.measures if not m.is_concluded(store, self.evaluation_id)]

    def is_finished(self) -> bool:
        return self.has_result() and not self.unconcluded()


def way_of(
    corpus: TokenizedCorpus, shard_tokens: int, versions: Versions, measures: Sequence[Measure]
) -> str:
    """A hash of how shards are made. Only those of one way are added together."""
    settings = [setting for measure in measures for setting in measure.settings]
    return digest([corpus.key, shard_tokens, versions, settings])[:16]


@dataclass(eq=False)
class Task:
    """The driver's view of it."""

    evaluation: Evaluation
    assignment: Assignment
    plan: Plan
    left: set[Shard]
    listed_at: datetime
    tries: Counter[Shard] = field(default_factory=Counter)
    reductions: int = 0
    is_over: bool = False
    error: str | None = None

    @property
    def tokens_left(self) -> int:
        return sum(shard.targets for shard in self.left)

    def record(self) -> Row:
        return self.evaluation.record() | {"listed_at": self.listed_at}
