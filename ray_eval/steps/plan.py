"""Tokenized corpora become shards, and the store says which of those are left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from ray_eval.core.errors import InputError
from ray_eval.corpus import shards
from ray_eval.corpus.shards import Plan
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.windows import Windowing
from ray_eval.steps.assignment import Assignment, Task, sums_for, way_of
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.prepare import Prepared
from ray_eval.store.corpora import read_outline
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Store

_PARTS_PER_PLAN = 64

Cut = tuple[TokenizedCorpus, Windowing, int]
"""All that a plan depends on. The last is the tokens of a shard."""


def assign(evaluation: Evaluation, corpus: TokenizedCorpus, context: Context) -> Assignment:
    stored, versions, cut = context.stored, evaluation.versions, evaluation.windowing
    flops = evaluation.checkpoint.flops_per_token(cut.size)
    size = shards.shard_tokens(flops, context.executor.device)
    measures = stored.measures(evaluation)
    replaces = stored.result(evaluation).get("created_at") if stored.lacks(evaluation) else None
    labels = [measure.label for measure in measures if measure.label]
    way = way_of(corpus, size, versions, measures)
    folder = ShardFolder.of(context.store, evaluation.id, labels, replaces, way)
    sums = sums_for(evaluation, measures, context.store)
    return Assignment(evaluation.id, corpus, cut, size, versions, measures, folder, replaces, sums)


@dataclass(frozen=True)
class Round:
    """Evaluations that are scored together, one for each id."""

    evaluations: list[Evaluation]
    assign: Callable[[Evaluation, TokenizedCorpus, Context], Assignment] = assign
    title: str = ""
    is_last: bool = True


def plan(round_: Round, prepared: Prepared, context: Context) -> list[Task]:
    """What is left to do."""
    corpora = prepared.corpora
    ready = [evaluation for evaluation in round_.evaluations if evaluation.id in corpora]
    assignments = [round_.assign(e, corpora[e.id], context) for e in ready]
    plans = plans_of([(a.corpus, a.windowing, a.shard_tokens) for a in assignments], context)
    tasks, now = list[Task](), datetime.now(UTC)
    for evaluation, assignment, own in zip(ready, assignments, plans, strict=True):
        if not own.shards:
            raise InputError(
                f"{evaluation}: {assignment.corpus.tokens:,} token(s) leave nothing to score at a "
                f"context of {evaluation.windowing.context}. Give more text, or use a shorter "
                "context or another protocol."
            )
        if (left := assignment.shards.missing(own.shards)) or not assignment.is_finished():
            # Results are listed in the job's order, whichever happens to finish first.
            listed_at = now + timedelta(microseconds=len(tasks))
            tasks.append(Task(evaluation, assignment, own, left, listed_at))
    _warn_of_unlike_contexts(tasks, context)
    return tasks


def plans_of(cuts: Sequence[Cut], context: Context) -> list[Plan]:
    """Checkpoints of one shape and tokenizer share theirs."""
    context.progress.status("Planning")
    keys = [(corpus.key, windowing, size) for corpus, windowing, size in cuts]
    started = {}
    for key, cut in dict(zip(keys, cuts, strict=True)).items():
        if key not in context.plans:
            parts = range(len(cut[0].parts))
            step = len(parts) if cut[1].max_windows else _PARTS_PER_PLAN
            groups = [parts[at : at + step] for at in parts[::step]]
            started[key] = context.executor.map(partial(_plan, context.store, cut), groups)
    context.plans.update({key: shards.merge(list(plans)) for key, plans in started.items()})
    return [context.plans[key] for key in keys]


def _warn_of_unlike_contexts(tasks: list[Task], context: Context) -> None:
    """A protocol's default context is capped at each model's own limit."""
    defaulted = {protocol.name for protocol in context.job.protocols if protocol.context is None}
    for task in tasks:
        cut = task.evaluation.windowing
        if cut.protocol in defaulted and task.plan.full_sequences:
            usual = cut.rule.default_context
            contexts = sorted({min(usual, limit or usual) for limit in context.limits.values()})
            if len(contexts) > 1 and not context.job.gate:
                context.progress.note(
                    f"Warning: the models get contexts of {' and '.join(map(str, contexts))}"
                    f", and {task.evaluation.corpus.name} has longer documents, so they cannot be "
                    f"compared. To compare them, give --context {min(contexts)}.",
                    once=True,
                )


def _plan(store: Store, cut: Cut, parts: range) -> Plan:
    corpus, windowing, size = cut
    outlines = ((part, read_outline(store, corpus, part)) for part in parts)
    return shards.plan_parts(corpus, outlines, windowing, size)
