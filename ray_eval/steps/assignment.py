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
from ray_eval.measures.loss import KEPT
from ray_eval.spec.windows import Windowing
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Row, Store
from ray_eval.store.sums import KeptSums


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
    sums: tuple[KeptSums, ...] = ()
    """Where its documents' sums are kept for reuse. The last has all that its measures need."""
    is_round: bool = False
    """Whether its corpus is only some of the evaluation's, and so it ends with those sums."""

    @property
    def own_sets(self) -> str:
        """What the names of the sets begin with that are scored for this very result."""
        return f"{self.evaluation_id}-{digest(str(self.replaces))[:8]}"

    @property
    def set_name(self) -> str:
        return f"{self.own_sets}-{digest(self.shards.path)[:16]}"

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
        if self.is_round:
            return all(sums.holds(self.set_name) for sums in self.sums)
        return self.has_result() and not self.unconcluded()


def why_not_by_document(windowing: Windowing, measures: Sequence[Measure]) -> str | None:
    """Why a document's sums cannot be carried from one selection to another."""
    if windowing.rule.reading.join != "none":
        return f"{windowing.protocol} joins documents"
    if windowing.max_windows:
        return "max_windows may end inside a document"
    titles = [measure.title for measure in measures if not measure.is_by_document]
    return f"{titles[0]} is not kept by document" if titles else None


def sums_for(
    evaluation: Evaluation, measures: Sequence[Measure], store: Store
) -> tuple[KeptSums, ...]:
    if why_not_by_document(evaluation.windowing, ()):
        return ()
    plain = KeptSums.of(store, evaluation.scoring, KEPT)
    listings = [measure.listing for measure in measures if measure.listing]
    if not listings or why_not_by_document(evaluation.windowing, measures):
        return (plain,)
    return plain, KeptSums.of(store, digest([evaluation.scoring, listings])[:16], None)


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
