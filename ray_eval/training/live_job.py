"""Runs the scoring loop on a live module. Its store is in memory, so no file is needed."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.files import InMemory
from ray_eval.core.fingerprints import digest
from ray_eval.core.progress import Progress
from ray_eval.corpus import shards
from ray_eval.corpus.listing import find_corpus, refusing_unreadable
from ray_eval.engines import catalog
from ray_eval.engines.live.engine import LiveEngine
from ray_eval.engines.live.forward import config_of, is_of_transformers
from ray_eval.engines.live.ranks import Ranks
from ray_eval.executors.in_process import map_here
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.live import Series, live_model
from ray_eval.spec.job import Job, name_of
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.in_memory import written_to
from ray_eval.steps.loop import score_missing
from ray_eval.steps.prepare import prepare
from ray_eval.steps.reduce import reduce
from ray_eval.steps.rendering import rendered
from ray_eval.steps.resolve import (
    checked_corpora,
    default_windowings,
    sampling_of,
    whole_of,
    windowings_of,
)
from ray_eval.steps.scorer import Scorer
from ray_eval.steps.stored import Stored
from ray_eval.steps.suites import suites_of
from ray_eval.steps.workloads import Workload
from ray_eval.store.origins import write_records
from ray_eval.store.records import Result
from ray_eval.store.store import Store

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class LiveResult:
    """A result that is in the store in memory, under a provisional id."""

    evaluation: Evaluation
    """With its final id, which comes from what the module predicted."""
    store: Store
    provisional_id: str
    revision: str
    """The same for all results of one call, so that they are known to be of one model."""

    def in_series(self, series: str) -> "LiveResult":
        checkpoint = self.evaluation.checkpoint
        given = live_model(checkpoint.given, series, checkpoint.given.step)
        named = replace(checkpoint, name=name_of(given), given=given)
        return replace(self, evaluation=replace(self.evaluation, checkpoint=named))

    def result(self) -> Result:
        return replace(
            self.store.list_under(self.provisional_id, self.evaluation.names()),
            evaluation_id=self.evaluation.id,
            revision=self.revision,
            sample_of=self.evaluation.whole.id if self.evaluation.sampling else None,
            # A plain module's arithmetic is unknown, and no job should plan by a trainer's pace.
            flops_per_token=None,
        )


class LiveJob:
    """Prepares its corpora once, and plans once for each context limit."""

    def __init__(self, job: Job, series: Series, progress: Progress, tokens: int | None) -> None:
        self._series = series
        self._batch_tokens = tokens
        self._files = InMemory()
        store = Store(self._files)
        job = rendered(job, lambda: store, progress)
        self._context = Context(
            job=job,
            store=store,
            cache=CheckpointCache(job.checkpoint_cache_gb),
            stored=Stored(job, store, rescore=False),
            executor=_LiveExecutor(),
            progress=progress,
            shard_tokens=shards.MAX_SHARD_TOKENS,  # the ranks wait for each other after each shard
        )
        self._samplings = [sampling_of(corpus, job) for corpus in job.corpora]
        with refusing_unreadable():
            found = [find_corpus(*written_to(store, whole_of(one, job))) for one in job.corpora]
        self._corpora = checked_corpora(job, found)
        self.suites = suites_of(job, self._corpora)

        prepared = prepare(self._evaluations(series.at(None, {})), self._context)
        if prepared.failures:
            raise InputError(f"{series.tokenizer}: {min(prepared.failures.values())}")
        for corpus in prepared.corpora.values():
            write_records(store, corpus)  # so that no call has to
        parts = [part for corpus in prepared.corpora.values() for part in corpus.parts]
        self._highest_id = max(part.highest_id for part in parts)

    def score(self, module: nn.Module, step: int | None, ranks: Ranks) -> list[LiveResult]:
        """Every rank runs the same loop on the same scores, and so takes the same decisions."""
        _check_head(module)
        config = config_of(module)
        asked = self._evaluations(self._series.at(step, config))
        _check(asked, ranks)
        longest = max(evaluation.windowing.size for evaluation in asked)
        engine = LiveEngine(module, ranks, longest, self._highest_id, self._batch_tokens)
        config["vocab_size"] = engine.vocabulary
        evaluations = distinct(self._evaluations(self._series.at(step, config), engine.dtype))

        store = Store(self._files.fork())
        scorer = Scorer(store, self._context.cache)
        scorer.use(engine, engine.weight_bytes)
        context = replace(
            self._context,
            store=store,
            # So that no corpus reuses another's documents, which were scored in other batches.
            stored=Stored(self._context.job, store, rescore=True),
            executor=_LiveExecutor(scorer, self._context.progress, ranks.size),
            corpora=dict(self._context.corpora),
            tokens_scored=Counter(),
        )
        outcomes = score_missing(evaluations, context)
        if outcomes.messages:
            raise EvaluationError("\n".join(outcomes.messages))

        fingerprints = [_fingerprint(evaluation, store) for evaluation in evaluations]
        results = []
        for evaluation, fingerprint in zip(evaluations, fingerprints, strict=True):
            known = replace(evaluation, checkpoint=self._series.at(step, config, fingerprint))
            results.append(LiveResult(known, store, evaluation.id, digest(fingerprints)))
        return results

    def _evaluations(self, checkpoint: Checkpoint, dtype: str = "float32") -> list[Evaluation]:
        versions = catalog.installed()["torch"]
        job = self._context.job
        return [
            Evaluation(
                checkpoint,
                corpus,
                windowing,
                "torch",
                dtype,
                versions,
                sampling,
                is_default_context=windowing in default_windowings(job, corpus, checkpoint),
            )
            for corpus, sampling in zip(self._corpora, self._samplings, strict=True)
            for windowing in windowings_of(job, corpus, checkpoint)
        ]


@dataclass
class _LiveExecutor:
    """Does everything in the calling thread. It tries nothing twice, since ranks must keep step."""

    scorer: Scorer | None = None
    progress: Progress | None = None
    ranks: int = 1

    device: str = "cpu"
    threads: int = 1
    is_one_machine: bool = True

    def ask(self, question: Callable[[], T], *, alone: bool = False) -> T:
        return question()

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        return map_here(function, items)

    def score(self, tasks: list[Task], *, more_follow: bool = False) -> None:
        assert self.scorer
        assert self.progress
        self.progress.start_clock()
        self.progress.workers(self.ranks, loading=0, waiting=0)
        for task in tasks:
            for shard in sorted(task.left):
                self.scorer.score(task.assignment, shard)
                self.progress.advance(shard.targets)
            lost = reduce(task.assignment, task.plan, task.record())
            assert not lost
        self.progress.workers(0, loading=0, waiting=0)

    # The module is loaded already, and is the caller's.

    def check_room(self, width: int) -> None: ...

    def check_files(self, evaluations: Sequence[Evaluation]) -> None: ...

    def expect(self, workload: Workload) -> None: ...

    def release_workers(self) -> None: ...


def _fingerprint(evaluation: Evaluation, store: Store) -> str:
    """Hashes what the module predicted. Its weights would miss its code, hooks and adapters."""
    predictions = [store.read_table("spans", evaluation.id, ["nll"])]
    if evaluation.corpus.given.messages_field:
        predictions.append(store.read_table("spans", evaluation.id, ["emitted_nll"]))
    if evaluation.is_task:
        predictions.append(store.read_table("choices", evaluation.id, ["log_prob"]))
    content = b"".join(column.to_numpy().tobytes() for column in predictions)
    return hashlib.sha256(content).hexdigest()[:32]


def _check_head(module: Any) -> None:
    if is_of_transformers(module) and module.get_output_embeddings() is None:
        raise InputError(
            f"A {type(module).__name__} predicts no tokens. Load it with AutoModelForCausalLM."
        )


def _check(evaluations: list[Evaluation], ranks: Ranks) -> None:
    asked = [[evaluation.id, evaluation.checkpoint.given.step] for evaluation in evaluations]
    if len(set(ranks.gather(digest(asked)))) > 1:
        raise InputError(
            "The ranks differ in their corpora, tokenizer, protocols or step. Give each the same "
            "whole corpora, and the evaluator will divide them."
        )
    for evaluation in evaluations:
        if evaluation.crosses_dynamic_rope:
            raise InputError(
                f"{evaluation} would change the model's dynamic rotary scaling. Use a context of "
                f"at most {evaluation.checkpoint.dynamic_rope_from}, or score a checkpoint with "
                "`run`."
            )
