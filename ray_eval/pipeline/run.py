"""A job from its description to its results."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.progress import Progress
from ray_eval.pipeline.conclusion import Conclusion, conclude
from ray_eval.pipeline.rounds import evaluate_in_rounds, gate_in_rounds
from ray_eval.pipeline.starting import started
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job
from ray_eval.spec.job_file import make_job, read_job
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.gate import candidates_of, comparable_pairs, gate_outcomes, references_of
from ray_eval.steps.measure_text import measure_text
from ray_eval.steps.outcomes import Outcomes, outcomes_of
from ray_eval.steps.plan import Round, plan
from ray_eval.steps.prepare import prepare
from ray_eval.steps.recheck import recheck
from ray_eval.steps.resolve import Resolved, resolve
from ray_eval.steps.rounds import explain_no_reuse, first_looks
from ray_eval.steps.run_record import RunRecord
from ray_eval.steps.score import look_ahead, score
from ray_eval.store.schemas import SCHEMAS

GivenJob = Job | Mapping[str, Any] | str | os.PathLike[str]


def run_job(job: Job, rescore: bool, verbose: bool) -> Conclusion:
    with Progress() as progress, closing(Tracking(job.track, progress)) as tracking:
        start = partial(started, job, progress=progress, rescore=rescore, verbose=verbose)
        return run_once(job, progress, start, tracking, rescore)


def run_once(
    job: Job,
    progress: Progress,
    start: Callable[[Resolved], AbstractContextManager[Context]],
    tracking: Tracking,
    rescore: bool = False,
) -> Conclusion:
    resolved = evaluations, absent, store, _ = resolve(job, progress, rescore)
    with RunRecord(job, store, progress, absent) as record:
        with start(resolved) as context:
            evaluations = choose_engines(evaluations, context)
            recheck(evaluations, context)
            look_ahead(evaluations, context)
            explain_no_reuse(evaluations, context)
            outcomes = (evaluate_gate if job.gate else evaluate_all)(evaluations, context)
            context.executor.score([])  # which lets go of a worker that was kept for a round
            measure_text(outcomes.finished(evaluations), context)
        record.tokens_scored = context.tokens_scored
        ended = conclude(job, distinct(evaluations), absent, outcomes, record, store, progress)
    tracking.log(ended.results, store)
    return ended


def evaluate(round_: Round, context: Context) -> Outcomes:
    """In one go."""
    prepared = prepare(round_.evaluations, context)
    tasks = plan(round_, prepared, context)
    score(round_, tasks, context)  # which commits each shard, and reduces each evaluation
    return outcomes_of(round_.evaluations, tasks, prepared.failures)


def evaluate_all(evaluations: list[Evaluation], context: Context) -> Outcomes:
    prepared = prepare(lacking := context.stored.lacking(evaluations), context)
    looks = first_looks(Round(lacking), prepared, context)
    outcomes = evaluate(Round([e for e in lacking if e not in looks], is_last=not looks), context)
    return outcomes | evaluate_in_rounds(looks, prepared, context)


def evaluate_gate(evaluations: list[Evaluation], context: Context) -> Outcomes:
    pairs, prepared = comparable_pairs(evaluations, context)
    looks = first_looks(candidates_of(pairs, prepared, Outcomes()), prepared, context)
    at_once = [pair for pair in pairs if pair.candidate not in looks]
    of_references = evaluate(references_of(at_once, context), context)
    of_candidates = evaluate(candidates_of(at_once, prepared, of_references), context)
    theirs, ours = gate_in_rounds(looks, pairs, prepared, context)
    of_both = of_references | theirs, of_candidates | ours
    return gate_outcomes(evaluations, prepared, *of_both, context)


def run(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """Scores what the store lacks, and returns the job's rows of the `results` table.

    The job is a `Job`, its keys in a dict, or the path of a job file. `rescore` scores stored
    evaluations afresh, and `verbose` shows Ray's and the engines' logs. Raises `InputError`
    before anything is scored, or `EvaluationError` once all that could finish has.
    """
    ended = run_job(_as_job(job), rescore, verbose)
    return _unless_failed(
        ended, pl.DataFrame([one.to_row() for one in ended.results], SCHEMAS["results"])
    )


def gate(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """As `run`, for a job with a gate. Returns its rows of `comparisons`, each with a verdict."""
    ended = run_job(with_gate(_as_job(job)), rescore, verbose)
    return _unless_failed(
        ended, pl.DataFrame([one.to_row() for one in ended.comparisons], SCHEMAS["comparisons"])
    )


def with_gate(job: Job) -> Job:
    if not job.gate:
        raise InputError("A gate needs a reference. Give --reference, or the job's key 'gate'.")
    return job


def _as_job(job: GivenJob) -> Job:
    if isinstance(job, Job):
        return job
    return make_job(job) if isinstance(job, Mapping) else read_job(Path(job))


def _unless_failed(ended: Conclusion, rows: pl.DataFrame) -> pl.DataFrame:
    if ended.failures:
        raise EvaluationError(ended.failures, rows)
    return rows
