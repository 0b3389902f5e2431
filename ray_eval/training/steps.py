"""A job's steps for a live module. They use a store in memory, so no file is needed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from torch import nn

from ray_eval.core.errors import InputError
from ray_eval.core.fingerprints import digest
from ray_eval.core.memory import InMemory
from ray_eval.core.progress import Progress
from ray_eval.corpus import shards
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines import catalog
from ray_eval.engines.live.engine import LiveEngine
from ray_eval.engines.live.forward import config_of
from ray_eval.engines.live.ranks import Ranks
from ray_eval.executors.in_process import map_here
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.live import Series
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Assignment, Task
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.executor import Executor
from ray_eval.steps.in_memory import found_in
from ray_eval.steps.plan import Round, assign, plan
from ray_eval.steps.prepare import prepare
from ray_eval.steps.reduce import reduce
from ray_eval.steps.resolve import checked_corpora, windowings_of
from ray_eval.steps.sampling import sampling_of
from ray_eval.steps.scorer import Scorer
from ray_eval.steps.stored import Stored
from ray_eval.store.store import Row, Store

T = TypeVar("T")
U = TypeVar("U")


class _Here:
    """As much of an executor as it takes to prepare and plan, in the calling thread."""

    device, threads, is_one_machine = "cpu", 1, True

    def ask(self, question: Callable[[], T], *, alone: bool = False) -> T:
        return question()

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        return map_here(function, items)


class Scored(NamedTuple):
    """One call's evaluations, with their shards committed."""

    evaluations: list[Evaluation]
    tasks: list[Task]
    store: Store

    def reduce(self) -> list[Row]:
        for task in self.tasks:
            # A plain module's arithmetic is unknown, and no job should plan by a trainer's pace.
            lost = reduce(task.assignment, task.plan, task.record() | {"flops_per_token": None})
            assert not lost
        return [self.store.list_under(e.id, e.names()) for e in self.evaluations]


class LiveJob:
    """It prepares its corpora once, and plans once for each context limit."""

    def __init__(self, job: Job, series: Series, progress: Progress, tokens: int | None) -> None:
        if any(sampling_of(corpus, job) for corpus in job.corpora):
            raise InputError(
                "An evaluator does not stop at a precision. Give the corpus a 'sample'."
            )
        self._series, self._batch_tokens, self._files = series, tokens, InMemory()
        store, cache = Store(self._files), CheckpointCache(job.checkpoint_cache_gb)
        stored, limits = Stored(job, store, False), dict[str, int | None]({series.name: None})
        self._context = Context(
            job, store, cache, stored, cast(Executor, _Here()), progress, limits
        )
        self._corpora = checked_corpora(job, [found_in(store, one) for one in job.corpora])
        prepared = prepare(self._evaluations(series.at(None, {})), self._context)
        for failure in prepared.failures.values():
            raise InputError(f"{series.tokenizer}: {failure}")
        parts = [part for corpus in prepared.corpora.values() for part in corpus.parts]
        self._highest_id = max(part.highest_id for part in parts)

    def score(self, module: nn.Module, step: int | None, ranks: Ranks) -> Scored:
        store, progress = Store(self._files.fork()), self._context.progress
        context = replace(
            self._context, store=store, stored=Stored(self._context.job, store, False)
        )
        config = config_of(module)
        asked = self._evaluations(self._series.at(step, config))
        _check(asked, ranks)
        longest = max(evaluation.windowing.size for evaluation in asked)
        engine = LiveEngine(module, ranks, longest, self._highest_id, self._batch_tokens)
        config["vocab_size"] = engine.vocabulary

        unnamed = self._evaluations(self._series.at(step, config), engine.dtype)
        round_ = Round(list({e.id: e for e in unnamed}.values()), _assign)
        tasks = plan(round_, prepare(round_.evaluations, context), context)
        scorer = Scorer(store, context.cache)
        scorer.use(engine, engine.weight_bytes)
        progress.start_clock()
        progress.workers(ranks.size, loading=0, waiting=0)
        for task in tasks:
            for shard in task.plan.shards:
                scorer.score(task.assignment, shard)
                progress.advance(shard.targets)
        progress.workers(0, loading=0, waiting=0)

        # Only now is it known by what it has predicted, and so only now have they their ids.
        known = self._series.at(step, config, engine.fingerprint)
        named = {e: replace(e, checkpoint=known) for e in unnamed}
        for task in tasks:
            task.evaluation, committed = named[task.evaluation], task.assignment
            task.assignment = replace(committed, evaluation_id=task.evaluation.id)
        return Scored(distinct(list(named.values())), tasks, store)

    def _evaluations(self, checkpoint: Checkpoint, dtype: str = "float32") -> list[Evaluation]:
        versions = catalog.installed()["torch"]
        return [
            Evaluation(checkpoint, corpus, cut, "torch", dtype, versions)
            for corpus in self._corpora
            for cut in windowings_of(self._context.job, corpus, checkpoint)
        ]


def _assign(evaluation: Evaluation, corpus: TokenizedCorpus, context: Context) -> Assignment:
    """Nothing is resumed or reused, and the ranks wait for each other after each shard."""
    usual = assign(evaluation, corpus, context)
    return replace(usual, shard_tokens=shards.MAX_SHARD_TOKENS, sums=())


def _check(evaluations: list[Evaluation], ranks: Ranks) -> None:
    own: Any = [[evaluation.id, evaluation.checkpoint.given.step] for evaluation in evaluations]
    if len(set(ranks.gather(digest(own)))) > 1:
        raise InputError(
            "The ranks differ in their corpora, tokenizer, protocols or step. Give each the same "
            "whole corpora, and the evaluator will divide them."
        )
    for evaluation in (e for e in evaluations if e.crosses_dynamic_rope):
        raise InputError(
            f"{evaluation} would change the model's dynamic rotary scaling. Use a context of at "
            f"most {evaluation.checkpoint.dynamic_rope_from}, or score a checkpoint with `run`."
        )
