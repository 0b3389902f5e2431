"""Hands a round's tasks to the executor, whose workers each hold a `Scorer`."""

import itertools

from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.plan import Round
from ray_eval.steps.workloads import workloads_of


def look_ahead(evaluations: list[Evaluation], context: Context) -> None:
    """Tells the user what is stored, and the executor which model comes first."""
    executor, to_score = context.executor, context.stored.to_score(evaluations)
    context.stored.discard_leftovers()
    if reused := len({e.id for e in evaluations}) - len(to_score):
        some = f"{reused:,} evaluation(s) already stored."
        context.progress.note(some if to_score else "All results are stored; nothing to score.")
    # A gate's reference may have stored all that its candidates need.
    lacking = context.stored.lacking(to_score)
    for first, _ in itertools.islice(workloads_of(lacking, executor.device, executor.threads), 1):
        executor.expect(first)


def score(round_: Round, tasks: list[Task], context: Context) -> None:
    progress = context.progress
    if tasks:
        total, left = sum(t.plan.targets for t in tasks), sum(t.tokens_left for t in tasks)
        progress.begin(total, total - left, round_.title)
    for task in tasks:
        context.tokens_scored[task.evaluation.id] += task.tokens_left
    context.executor.score(tasks, more_follow=not round_.is_last)
    if tasks:
        progress.summarize()
