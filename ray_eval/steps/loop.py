"""The one loop that scores: plain jobs, reuse, samples, gates, `--follow` and the Evaluator."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ray_eval.core.errors import EvaluationError
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.generating import generate_missing, write_generated
from ray_eval.steps.outcomes import REFERENCE_FAILED, Failures, Outcomes, outcomes_of
from ray_eval.steps.plan import Pass, Stage, Wanted, plan, tasks_of
from ray_eval.steps.rounds import Rates, Round, next_round
from ray_eval.steps.targets import Target, end_rescoring, enlargements, targets_of
from ray_eval.store.files import StoreError

Checks = Callable[[list[Evaluation], int], dict[Evaluation, Rates]]
"""Checks the finished evaluations for the nth time, and returns the samples that must grow."""


def score_missing(
    evaluations: list[Evaluation], context: Context, checks: Checks | None = None
) -> Outcomes:
    return outcomes_of(evaluations, fill_store(evaluations, context, checks), context)


def fill_store(evaluations: list[Evaluation], context: Context, checks: Checks | None) -> Failures:
    """Gives the store every result and comparison of these that it is missing."""
    targets, failures = targets_of(evaluations, context)
    score_generated = partial(_run, title="Reference", more_follow=True, context=context)
    generated = generate_missing(evaluations, failures, score_generated, context)
    undecided = _undecided(evaluations, checks, failures, context)
    wanted = {
        target: target.first_round(context) for target in targets if target.id not in failures
    }
    wanted = wanted or next(undecided, {})
    numbers = itertools.count(1)
    while wanted:
        stages = plan(wanted, context)
        failures |= _score(stages, wanted, next(numbers), context)
        completed = {one.target for stage in stages for one in stage.passes if one.writes_result}
        wanted = {target: wanted[target] for target in wanted if target not in completed}
        wanted = _advance(wanted, failures, context) or next(undecided, {})
    write_generated(generated, failures, context)
    if context.stored.rescore:
        end_rescoring(targets)
    if not context.keeps_workers:
        context.executor.release_workers()
    return failures


def _score(stages: list[Stage], wanted: Wanted, number: int, context: Context) -> Failures:
    """Scores one stage after another. Each pass ends with a result, or with its documents' sums."""
    is_sampling = any(round_.sampling for round_ in wanted.values())
    failures: Failures = {}
    for stage in stages:
        for pass_ in stage.passes:
            if pass_.after and pass_.after in failures:
                failures[pass_.id] = REFERENCE_FAILED
        tasks = tasks_of([one for one in stage.passes if one.id not in failures], context)
        for pass_ in tasks:
            if pass_.target and pass_.documents is not None:
                wanted[pass_.target].assignment.shards.note_documents(pass_.documents["document"])
        title = _title(stage, list(tasks), number if is_sampling else None)
        more_follow = context.keeps_workers or is_sampling or stage is not stages[-1]
        for task in tasks.values():
            context.tokens_scored[task.evaluation.id] += task.tokens_left
        _run(list(tasks.values()), title, more_follow, context)
        failures |= {pass_.id: task.error for pass_, task in tasks.items() if task.error}
    return failures


def _advance(wanted: Wanted, failures: Failures, context: Context) -> Wanted:
    """Has each target write its result, or ask for another round. Adds to the failures."""
    alive = [target for target in wanted if target.id not in failures]
    candidates = [target for target in alive if target.is_candidate]
    results = [target for target in alive if not target.pair]
    noise_floors = [target for target in alive if target.pair and not target.is_candidate]

    # A reference goes on for as long as any of its candidates does. Its noise floor comes last,
    # so that the two do not write its result at once.
    following: Wanted = {}
    for group in candidates, results, noise_floors:
        needed = {target.pair.reference.id for target in following if target.pair}
        answers: dict[Target, Iterator[Round | None]] = {}
        for target in group:
            context.progress.status("Adding up")
            asked = replace(wanted[target], is_needed_further=target.evaluation.id in needed)
            if asked.assignment.grader:
                answers[target] = map(next_round, [asked])
            else:
                answers[target] = context.executor.map(next_round, [asked])
        for target, answer in answers.items():
            try:
                further = next(answer)
            except StoreError:
                raise
            except EvaluationError as error:
                failures[target.id] = f"its documents are scored, but adding them failed: {error}"
            else:
                if further:
                    following[target] = further

    for target in following:
        if target.pair and target.pair.reference.id in failures:
            failures[target.id] = REFERENCE_FAILED
    return {target: following[target] for target in following if target.id not in failures}


def _undecided(
    evaluations: list[Evaluation], checks: Checks | None, failures: Failures, context: Context
) -> Iterator[Wanted]:
    """Yields, whenever all results are written, the samples to go on with. Adds to the failures."""
    if checks is None:
        return
    for number in itertools.count(1):
        asked = checks([one for one in evaluations if one.id not in failures], number)
        if not asked:
            return
        wanted, failed = enlargements(asked, context)
        failures |= failed
        yield wanted


def _run(tasks: list[Task], title: str, more_follow: bool, context: Context) -> None:
    progress = context.progress
    if tasks:
        total = sum(task.plan.targets for task in tasks)
        progress.begin(total, total - sum(task.tokens_left for task in tasks), title)
    context.executor.score(tasks, more_follow=more_follow)
    if tasks:
        progress.summarize()


def _title(stage: Stage, passes: list[Pass], round_number: int | None) -> str:
    parts = [stage.title]
    if round_number:
        parts.insert(0, f"round {round_number}")
    elif all(one.documents is not None for one in passes):
        parts.insert(0, "new documents")
    return ", ".join(filter(None, parts)).capitalize()
