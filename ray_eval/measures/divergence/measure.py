"""The reference leaves its hidden states and its head in the store.

A candidate scores the same shards, and rebuilds the reference's distribution from them.
"""

import zlib
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from ray_eval.corpus.shards import Shard
from ray_eval.engines.base import Ability, Engine, Scores, Window
from ray_eval.measures.base import Ask, Committed, Measure
from ray_eval.measures.divergence.reduction import LISTED, PairReduction
from ray_eval.measures.divergence.worst_tokens import in_context
from ray_eval.measures.sums import ScoredShard, Sums
from ray_eval.spec.job import Job
from ray_eval.stats.withholding import withheld, withheld_in
from ray_eval.store.references import StoredStates
from ray_eval.store.replacing import replacing
from ray_eval.store.shard_reader import Filled
from ray_eval.store.store import Row, Store


@dataclass(frozen=True)
class ReferenceStates(Measure):
    states: StoredStates

    title, needs = "a gate", Ability.STATES

    def asker(self, shard: Shard, read: Filled) -> Ask:
        from ray_eval.measures.divergence import kld

        def ask(engine: Engine, some: slice) -> list[Scores]:
            head = self.states.head
            is_due = shard.start == 0 and not head.exists()  # not by every worker at once
            return kld.score_keeping_states(engine, read.windows[some], head if is_due else None)

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        states = b"".join(score["state"].tobytes() for score in scored.scores)
        self.states.write_states(scored.shard, states, _seal_of(scored.windows))
        return Sums(listed=scored.token_lists())


@dataclass(frozen=True)
class Divergence(Measure):
    reference: StoredStates
    reference_tokenizer: str
    """Its fingerprint."""
    reference_scoring: str
    """A hash of how the reference scores a document."""
    record: Row
    """The columns of `comparisons` that say what is compared."""
    replaces: datetime | None
    """When the stored comparison was made, if there is one."""

    title, needs, is_by_document = "a gate", Ability.STATES, True

    @property
    def listing(self) -> str:
        return self.reference_scoring

    @classmethod
    def is_asked_by(cls, job: Job) -> bool:
        return job.gate is not None

    def asker(self, shard: Shard, read: Filled) -> Ask:
        from ray_eval.measures.divergence import kld

        windows = read.windows
        content = self.reference.read_states(shard, _seal_of(windows))
        states = np.frombuffer(content, np.uint8).reshape(shard.targets, -1)
        starts = np.cumsum([0, *(np.count_nonzero(window.targets) for window in windows)])

        def ask(engine: Engine, some: slice) -> list[Scores]:
            first, stop, _ = some.indices(len(windows))
            theirs = states[starts[first] : starts[stop]]
            return kld.score_against(engine, windows[some], self.reference.head, theirs)

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        return Sums(listed=scored.token_lists() | {name: scored.all(name) for name in LISTED})

    def conclude(self, shards: Committed) -> None:
        store, reduction = shards.store, PairReduction(shards.drawn)
        for group in shards.read():
            reduction.add(group)
        measured, tables = reduction.finish()
        tokenizer = store.tokenizer(self.reference_tokenizer)
        worst = in_context(reduction.worst, store, shards.corpus, tokenizer)
        if shards.is_too_lossy:
            measured, tables = withheld(measured), {n: withheld_in(t) for n, t in tables.items()}
        with replacing(store, "comparisons", key := self.record["comparison_id"], ()) as target:
            for name, table in (tables | {"worst_tokens": worst}).items():
                target.write_table(name, key, [table])
            target.write_comparison(self.record | measured | {"created_at": datetime.now(UTC)})

    def is_concluded(self, store: Store, evaluation_id: str) -> bool:
        stored = store.comparison(self.record["comparison_id"])
        return stored is not None and stored["created_at"] != self.replaces


def _seal_of(windows: list[Window]) -> int:
    """Ties states to the very ids and targets that they came from."""
    return zlib.crc32(b"".join(part.tobytes() for window in windows for part in window))
