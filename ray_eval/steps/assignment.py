"""One pass of a model over a corpus: what its workers need to know, and what is left of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ray_eval.core.fingerprints import digest
from ray_eval.core.versions import Versions
from ray_eval.corpus.lm_eval.harness import Grader
from ray_eval.corpus.shards import Plan, Shard
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.base import Measure
from ray_eval.spec.windows import Windowing
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.columns import Row
from ray_eval.store.references import StateSet
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Store
from ray_eval.store.sums import KeptSums


@dataclass(frozen=True)
class Assignment:
    evaluation_id: str
    corpus: TokenizedCorpus
    """The evaluation's, or some of its documents."""
    windowing: Windowing
    shard_tokens: int
    versions: Versions
    measures: tuple[Measure, ...]
    shards: ShardFolder
    replaces: datetime | None
    """When the stored result was made, if it has to be made again."""
    sums: tuple[KeptSums, ...]
    """Where its documents' sums are kept for reuse. The last has all that its measures need."""
    writes_result: bool = True
    """Whether its shards are all of the result. Otherwise it ends with its sums and states."""
    states: StateSet | None = None
    """Where a gate's reference leaves its hidden states."""
    grader: Grader | None = None
    """If it has one, only the driver can add its shards up."""

    @property
    def store(self) -> Store:
        return self.shards.store

    @property
    def own_sets(self) -> str:
        """The start of the names of the sets of sums that are scored for this very result."""
        return f"{self.evaluation_id}-{digest(str(self.replaces))[:8]}"

    @property
    def set_name(self) -> str:
        return f"{self.own_sets}-{digest(self.shards.path)[:16]}"

    def has_result(self) -> bool:
        """Asks the store, since another driver may have written it."""
        result = self.store.result(self.evaluation_id)
        if result is None or result.created_at == self.replaces:
            return False
        return all(measure.is_in(result, self.store) for measure in self.measures)

    def unconcluded(self) -> list[Measure]:
        return [m for m in self.measures if not m.is_concluded(self.store, self.evaluation_id)]

    def is_finished(self) -> bool:
        if self.states and not self.states.is_indexed():
            return False
        if self.writes_result:
            return self.has_result() and not self.unconcluded()
        return all(sums.holds(self.set_name) for sums in self.sums)

    def shards_left(self, shards: Sequence[Shard]) -> set[Shard]:
        """Also takes back any committed shard that has lost its states."""
        stateless = self.states.missing(shards) if self.states else set()
        left = set() if self.is_finished() else self.shards.missing(shards)
        for shard in stateless - left:
            self.shards.discard(shard)
        return left | stateless


def why_not_by_document(windowing: Windowing, measures: Sequence[Measure] = ()) -> str | None:
    """Says why a document's sums cannot be carried from one selection to another, if so."""
    if windowing.rule.reading.join != "none":
        return f"{windowing.protocol} joins documents"
    if windowing.max_windows:
        return "max_windows may end inside a document"
    titles = [measure.title for measure in measures if not measure.is_by_document]
    return f"{titles[0]} is not kept by document" if titles else None


@dataclass(eq=False)
class Task:
    """An assignment as the driver sees it, with how far it has come."""

    evaluation: Evaluation
    assignment: Assignment
    plan: Plan
    left: set[Shard]
    listed_at: datetime | None
    tries: Counter[Shard] = field(default_factory=Counter)
    reductions: int = 0
    is_over: bool = False
    error: str | None = None

    @property
    def tokens_left(self) -> int:
        return sum(shard.targets for shard in self.left)

    def record(self) -> Row:
        return self.evaluation.record() | {"listed_at": self.listed_at}
