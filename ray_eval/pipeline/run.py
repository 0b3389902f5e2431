"""A job from its description to its results. `steps/loop.py` does the scoring."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ray_eval.analysis.scores import with_suites
from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.fingerprints import digest
from ray_eval.core.progress import Progress
from ray_eval.models.patterns import read_step
from ray_eval.pipeline.conclusion import Conclusion, conclude
from ray_eval.pipeline.deciding import samples_to_enlarge
from ray_eval.pipeline.restarting import score_each_model_whole
from ray_eval.pipeline.starting import explain_no_reuse, look_ahead, resolving, started
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job, name_of
from ray_eval.spec.job_file import make_job, read_job
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.evaluation import distinct
from ray_eval.steps.measure_text import measure_text
from ray_eval.steps.resolve import Resolved
from ray_eval.steps.run_record import RunRecord
from ray_eval.store.index import note_change
from ray_eval.store.launches import join_launch
from ray_eval.store.records import Comparison, Result

GivenJob = Job | Mapping[str, Any] | str | os.PathLike[str]


def run(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """Scores what the store lacks, and returns the job's rows of the `results` table.

    The job is a `Job`, its keys in a dict, or the path of a job file. `rescore` scores stored
    evaluations afresh, and `verbose` shows Ray's and the engines' logs. Raises `InputError`
    before anything is scored, or `EvaluationError` once all that could finish has.
    """
    ended = run_job(_as_job(job), rescore, verbose)
    return _unless_failed(ended, Result.to_frame(ended.results))


def gate(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """As `run`, for a job with a gate. Returns its rows of `comparisons`, each with a verdict."""
    ended = run_job(with_gate(_as_job(job)), rescore, verbose)
    return _unless_failed(ended, Comparison.to_frame(ended.comparisons))


def run_job(job: Job, rescore: bool, verbose: bool, launch_id: str | None = None) -> Conclusion:
    with Progress() as progress, closing(Tracking(job.track, progress)) as tracking:
        start = partial(started, job, progress=progress, rescore=rescore, verbose=verbose)
        return run_once(job, progress, start, tracking, rescore, launch_id)


def run_once(
    job: Job,
    progress: Progress,
    start: Callable[[Resolved], AbstractContextManager[Context]],
    tracking: Tracking,
    rescore: bool = False,
    launch_id: str | None = None,
) -> Conclusion:
    with resolving(job, progress, rescore) as resolved:
        store = resolved.store
        with RunRecord(job, store, progress, resolved.absent) as record:
            carried = []
            if launch_id and job.watch.fail_on_regression:
                carried = join_launch(store, digest([launch_id, _job_key(job)]), record.id)
            with start(resolved) as context:
                evaluations = choose_engines(resolved.evaluations, context)
                look_ahead(evaluations, context)
                explain_no_reuse(evaluations, context)
                context.stored.discard_leftovers()
                checks = partial(samples_to_enlarge, job, store)
                evaluations, outcomes = score_each_model_whole(
                    resolved.evaluations, evaluations, context, checks
                )
                measure_text(outcomes.finished(evaluations), context)
            record.tokens_scored = context.tokens_scored
            evaluations = distinct(evaluations)
            ended = conclude(
                job,
                evaluations,
                resolved.absent,
                outcomes,
                record,
                store,
                progress,
                carried=carried,
                suites=resolved.suites,
            )
        note_change(store)
        tracking.log(with_suites(ended.results, resolved.suites), store)
    return ended


def with_gate(job: Job) -> Job:
    if not job.gate:
        raise InputError("A gate needs a reference. Give --reference, or the job's key 'gate'.")
    return job


def _job_key(job: Job) -> object:
    """Tells jobs apart that share a launch id. A retry may have a newer checkpoint or folder."""
    series = {one.series or read_step(name_of(one))[1] or name_of(one) for one in job.models}
    corpora = [str(corpus.source).removeprefix(f"{Path.cwd()}/") for corpus in job.corpora]
    return job.name, sorted(series), corpora, job.model_dump(mode="json", include={"protocols"})


def _as_job(job: GivenJob) -> Job:
    if isinstance(job, Job):
        return job
    return make_job(job) if isinstance(job, Mapping) else read_job(Path(job))


def _unless_failed(ended: Conclusion, rows: pl.DataFrame) -> pl.DataFrame:
    if ended.failures:
        raise EvaluationError(ended.failures, rows)
    return rows
