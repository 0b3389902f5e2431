"""What each step of a job has at hand."""

from collections import Counter
from dataclasses import dataclass, field

from ray_eval.core.progress import Progress
from ray_eval.corpus.shards import Plan
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.models.cache import CheckpointCache
from ray_eval.spec.job import Job
from ray_eval.steps.executor import Executor
from ray_eval.steps.stored import Stored
from ray_eval.store.store import Store


@dataclass(frozen=True)
class Context:
    job: Job
    store: Store
    cache: CheckpointCache
    stored: Stored
    executor: Executor
    progress: Progress
    model_count: int = 1
    keeps_workers: bool = False
    """Whether another run follows on the same executor."""
    shard_tokens: int | None = None
    """A size for all shards, in place of one that suits each model."""

    # What the steps have made, so that a later round of the job makes none of it again.
    tokenizers: dict[object, Tokenizer | str] = field(default_factory=dict)
    corpora: dict[str, TokenizedCorpus] = field(default_factory=dict)
    plans: dict[object, Plan] = field(default_factory=dict)
    server_faults: dict[str, str | None] = field(default_factory=dict)
    tokens_scored: Counter[str] = field(default_factory=Counter)
    """By evaluation id."""
