"""What a job would score: its steps as far as the plan."""

from collections import Counter

from ray_eval.core.errors import EvaluationError
from ray_eval.core.progress import Progress
from ray_eval.pipeline.starting import started
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.gate import bytes_to_store, candidates_of, comparable_pairs, references_of
from ray_eval.steps.outcomes import Outcomes, outcomes_of
from ray_eval.steps.plan import Round, plan
from ray_eval.steps.prepare import prepare
from ray_eval.steps.recheck import recheck
from ray_eval.steps.resolve import resolve
from ray_eval.steps.settle import settle
from ray_eval.store.store import Row

_COLUMNS = {"evaluation_id", "model", "corpus", "corpus_fingerprint", "protocol", "context"}
_COLUMNS |= {"stride", "max_documents", "max_windows", "engine", "dtype"}


def dry_run(job: Job, *, verbose: bool = False) -> list[Row]:
    """A row for each evaluation. It tokenizes, for `run` to reuse, and loads no weights."""
    with Progress() as progress:
        resolved = resolve(job, progress, is_dry=True)
        with started(job, resolved, progress, False, verbose, scores=False) as context:
            evaluations = settle(resolved.evaluations, context)
            recheck(evaluations, context, writes=False)
            tasks = _tasks(evaluations, context)
    plans = {task.evaluation.id: (task.plan.windows, task.plan.targets) for task in tasks}
    left, to_store, rows = Counter[str](), bytes_to_store(tasks), []
    for task in tasks:
        left[task.evaluation.id] += task.tokens_left
    for e in distinct(evaluations):
        stored = context.stored.result(e)
        windows, tokens = plans.get(e.id) or (stored["windows"], stored["tokens"])
        rows.append(
            {name: value for name, value in e.record().items() if name in _COLUMNS}
            | {"windows": windows, "tokens": tokens}
            # Under a second name it is not scored again.
            | {"tokens_to_score": left.pop(e.id, 0), "bytes_to_store": to_store.pop(e.id, 0)}
        )
    return rows


def _tasks(evaluations: list[Evaluation], context: Context) -> list[Task]:
    to_score = context.stored.to_score(evaluations)
    if (prepared := prepare(to_score, context)).failures:
        raise EvaluationError("\n".join(outcomes_of(to_score, [], prepared.failures).messages))
    rounds = [Round(to_score)]
    if context.job.gate:
        pairs, _ = comparable_pairs(evaluations, context)
        rounds = [references_of(pairs, context), candidates_of(pairs, prepared, Outcomes())]
    return [task for round_ in rounds for task in plan(round_, prepared, context)]
