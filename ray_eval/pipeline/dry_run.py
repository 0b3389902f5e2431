"""What a job would score, and what that would cost: its steps as far as the plan."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import polars as pl

from ray_eval.analysis.rates import Rates
from ray_eval.core import machine
from ray_eval.core.errors import EvaluationError
from ray_eval.core.progress import Progress
from ray_eval.engines.hardware import count_gpus, describe_hardware
from ray_eval.pipeline.starting import started
from ray_eval.spec import engine_options
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.gate import (
    bytes_to_store,
    candidates_of,
    comparable_pairs,
    references_of,
    state_bytes,
)
from ray_eval.steps.memory import memory_bytes
from ray_eval.steps.outcomes import Outcomes, outcomes_of
from ray_eval.steps.pairs import Pair
from ray_eval.steps.plan import Round, plan, plans_of
from ray_eval.steps.prepare import prepare
from ray_eval.steps.recheck import recheck
from ray_eval.steps.resolve import resolve
from ray_eval.steps.rounds import Looks, explain_no_reuse, first_looks, wanted_by, with_references
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row

_COLUMNS = {"evaluation_id", "model", "corpus", "corpus_fingerprint", "protocol", "context"}
_COLUMNS |= {"stride", "max_documents", "max_windows", "engine", "dtype", "flops_per_token"}


@dataclass
class _Work:
    """By evaluation id."""

    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The windows and tokens of all the corpus."""
    left: dict[str, Counter[str]] = field(default_factory=dict)
    """Columns of its row."""

    def add(self, evaluation: Evaluation, **counts: int) -> None:
        self.left.setdefault(evaluation.id, Counter()).update(counts)


def dry_run(job: Job, *, verbose: bool = False) -> list[Row]:
    """A row for each evaluation. It tokenizes, for `run` to reuse, and loads no weights."""
    with Progress() as progress:
        resolved = resolve(job, progress, is_dry=True)
        with started(job, resolved, progress, False, verbose, scores=False) as context:
            evaluations = choose_engines(resolved.evaluations, context)
            recheck(evaluations, context, writes=False)
            explain_no_reuse(evaluations, context)
            work, costs = _work(evaluations, context), _costs(context)
            rows = [_row(evaluation, work, context) for evaluation in distinct(evaluations)]
            return [row | costs(e, row) for e, row in zip(distinct(evaluations), rows, strict=True)]


def _row(evaluation: Evaluation, work: _Work, context: Context) -> Row:
    stored = context.stored.result(evaluation)
    windows, tokens = work.sizes.get(evaluation.id) or (stored["windows"], stored["tokens"])
    left = work.left.pop(evaluation.id, Counter())  # under a second name it is not scored again
    return (
        {name: value for name, value in evaluation.record().items() if name in _COLUMNS}
        | {"windows": windows, "tokens": tokens}
        | {name: left[name] for name in ("tokens_to_score", "bytes_to_store", "tokens_fed")}
        | {"tokens_at_least": left["tokens_at_least"]}
    )


def _work(evaluations: list[Evaluation], context: Context) -> _Work:
    to_score, work = context.stored.to_score(evaluations), _Work()
    if (prepared := prepare(to_score, context)).failures:
        raise EvaluationError("\n".join(outcomes_of(to_score, [], prepared.failures).messages))
    pairs = comparable_pairs(evaluations, context)[0] if context.job.gate else []
    judged = candidates_of(pairs, prepared, Outcomes()) if pairs else Round(to_score)
    looks = first_looks(judged, prepared, context)
    at_once = [pair for pair in pairs if pair.candidate not in looks]
    rounds = [replace(judged, evaluations=[e for e in judged.evaluations if e not in looks])]
    rounds[:0] = [references_of(at_once, context)] * bool(pairs)
    _add_tasks([task for one in rounds for task in plan(one, prepared, context)], work)
    _add_looks(looks, {pair.candidate.id: pair for pair in pairs}, work, context)
    unsized = [e for e in to_score if e.id not in work.sizes]
    cuts = [(prepared.corpora[e.id], e.windowing, 2**20) for e in unsized]
    for evaluation, whole in zip(unsized, plans_of(cuts, context), strict=True):
        work.sizes[evaluation.id] = whole.windows, whole.targets
    return work


def _add_tasks(tasks: list[Task], work: _Work) -> None:
    to_store = bytes_to_store(tasks)
    for task in tasks:
        work.sizes[key := task.evaluation.id] = task.plan.windows, task.plan.targets
        work.add(
            task.evaluation,
            tokens_to_score=task.tokens_left,
            tokens_at_least=task.tokens_left,
            tokens_fed=sum(shard.fed for shard in task.left),
            bytes_to_store=to_store.pop(key, 0),
        )


def _add_looks(looks: Looks, pairs: Mapping[str, Pair], work: _Work, context: Context) -> None:
    """A sample may end at its first look, or take every document."""

    def lacking(some: Looks) -> dict[Evaluation, pl.DataFrame]:
        wanted = wanted_by(some, context)
        return with_references(wanted, pairs) if pairs else wanted

    for evaluation, documents in lacking(looks).items():
        work.add(evaluation, tokens_at_least=int(documents["tokens"].sum()))
    references = {pair.reference.id for pair in pairs.values()}
    for e, documents in lacking({e: replace(o, sampling=None) for e, o in looks.items()}).items():
        tokens, fed = documents.select("tokens", "tokens_fed").sum().row(0)
        states = tokens * state_bytes(e) * (e.id in references)
        work.add(e, tokens_to_score=tokens, tokens_fed=fed, bytes_to_store=states)


def _costs(context: Context) -> Callable[[Evaluation, Row], Row]:
    executor, rates = context.executor, Rates(indexed_results(context.store))

    @functools.cache
    def workers_of(width: int) -> Row:
        describe = functools.partial(describe_hardware, executor.device, executor.threads, width)
        if not executor.is_one_machine:  # how far it will grow is not known
            return {"hardware": executor.ask(describe), "workers": context.job.workers}
        on_gpus = executor.device == "gpu"
        room = count_gpus() // width if on_gpus else machine.cores() // (executor.threads * width)
        workers = 1 if context.job.executor == "local" else context.job.workers or max(room, 1)
        return {"hardware": describe(), "workers": workers}

    def costs(evaluation: Evaluation, row: Row) -> Row:
        where = {"hardware": None, "workers": None}
        if row["tokens_fed"]:
            where = workers_of(engine_options.width(evaluation.options))
        seconds = rates.worker_seconds(row | where)
        return where | {
            "flops": float(row["tokens_fed"] * row["flops_per_token"]),
            "memory_bytes": memory_bytes(evaluation),
            "worker_hours": seconds and seconds / 3600,
            "seconds": seconds and (seconds / where["workers"] if where["workers"] else None),
        }

    return costs
