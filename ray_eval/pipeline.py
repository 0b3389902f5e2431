"""A job from its description to its results."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ray_eval import shards
from ray_eval.errors import EvaluationError, InputError
from ray_eval.evaluation import Evaluation, expand
from ray_eval.job import Job
from ray_eval.jobfile import make_job, read_job
from ray_eval.progress import Progress
from ray_eval.report.warnings import warnings_about
from ray_eval.scoring import Assignment
from ray_eval.store.schemas import TABLES
from ray_eval.store.store import Row, Store

if TYPE_CHECKING:
    from ray_eval.cluster.crews import Task
    from ray_eval.cluster.scheduler import Scheduler


def run(
    job: Job | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rescore: bool = False,
    verbose: bool = False,
) -> pl.DataFrame:
    """Scores what the store lacks, and returns the job's rows of the `results` table.

    The job is a `Job`, its keys in a dict, or the path of a job file. `rescore` scores stored
    evaluations afresh, and `verbose` shows Ray's and the engines' logs. Raises `InputError`
    before anything is scored, or `EvaluationError` once all that could finish has.
    """
    if not isinstance(job, Job):
        job = make_job(job) if isinstance(job, Mapping) else read_job(Path(job))
    with Progress() as progress, _prepared(job, progress, rescore, verbose) as work:
        if rescore:
            for task in work.tasks:
                work.store.discard_shards(task.assignment.folder)
        total = sum(task.plan.targets for task in work.tasks)
        left = sum(shard.targets for task in work.tasks for shard in task.left)
        progress.begin(total, total - left)
        progress.note(_outlook(work, total, left))
        work.scheduler.run(work.tasks)
        progress.summarize()

        failures = work.failures | {t.evaluation.id: t.error for t in work.tasks if t.error}
        finished = (e for e in work.evaluations if e.id not in failures)
        rows = [work.store.list_under(e.id, e.names()) for e in finished]
        for warning in warnings_about(rows):
            progress.note(warning)

    results = pl.DataFrame(rows, schema=TABLES["results"])
    if failures:
        raise EvaluationError(_listed(work.evaluations, failures), results)
    return results


def plan(job: Job, *, verbose: bool = False) -> list[Row]:
    """What `run` would score. It tokenizes, for `run` to reuse, and loads no weights."""
    with Progress() as progress, _prepared(job, progress, False, verbose) as work:
        if work.failures:
            raise EvaluationError(_listed(work.evaluations, work.failures))
        sizes = {
            evaluation_id: {
                "windows": row["windows"],
                "tokens": row["tokens"],
                "tokens_to_score": 0,
            }
            for evaluation_id, row in work.stored.items()
        } | {
            task.evaluation.id: {
                "windows": task.plan.windows,
                "tokens": task.plan.targets,
                "tokens_to_score": sum(shard.targets for shard in task.left),
            }
            for task in work.tasks
        }
    rows = []
    for evaluation in work.evaluations:
        record = evaluation.record()
        shown = (
            "evaluation_id",
            "model",
            "corpus",
            "protocol",
            "context",
            "stride",
            "engine",
            "dtype",
        )
        rows.append({name: record[name] for name in shown} | sizes[evaluation.id])
        sizes[evaluation.id]["tokens_to_score"] = 0  # under a second name it is not scored again
    return rows


@dataclass(frozen=True)
class _Work:
    store: Store
    scheduler: "Scheduler"
    evaluations: list[Evaluation]
    stored: dict[str, Row]
    tasks: list["Task"]
    failures: dict[str, str]


@contextmanager
def _prepared(job: Job, progress: Progress, rescore: bool, verbose: bool) -> Iterator[_Work]:
    """Checks the job, connects to Ray, tokenizes, and plans what the store lacks."""
    progress.status("Finding models and corpora")
    evaluations = expand(job)
    store = Store.open(job.out, job.patience, create=True)

    # Only now, so that a job that is refused has not waited for Ray.
    from ray_eval.cluster import crews, preparing, scheduler, session, survey, visibility
    from ray_eval.cluster.resources import Resources

    progress.status("Connecting to Ray" if job.address else "Starting Ray")
    with session.connected(job.address, verbose):
        resources = Resources(job, progress)
        with visibility.visible_everywhere(resources, store, evaluations) as landmarks:
            evaluations, versions = survey.settle(evaluations, job, resources, progress)
            evaluations = list({(e.id, str(e)): e for e in evaluations}.values())
            distinct = {e.id: e for e in evaluations}
            stored = {key: row for key in distinct if (row := store.result(key))}
            has_tokens = {key for key, row in stored.items() if row["has_tokens"]}
            complete = set() if rescore else has_tokens if job.keep_tokens else set(stored)
            wanted = [e for e in distinct.values() if e.id not in complete]

            corpora, failures = preparing.tokenize_corpora(wanted, job, store, resources, progress)
            assignments = [
                Assignment(
                    e.id,
                    corpora[e.id],
                    e.windowing,
                    shards.shard_tokens(
                        e.checkpoint.flops_per_token(e.windowing.size), resources.device
                    ),
                    versions[e.engine],
                    keep_tokens=job.keep_tokens or e.id in has_tokens,
                )
                for e in wanted
                if e.id in corpora
            ]

            progress.status("Planning")
            tasks = []
            plans = preparing.plan_shards(assignments, store, resources)
            for assignment, planned in zip(assignments, plans, strict=True):
                evaluation = distinct[assignment.evaluation_id]
                if not planned.shards:
                    raise InputError(
                        f"{evaluation}: {assignment.corpus.tokens:,} token(s) leave nothing to "
                        f"score at a context of {evaluation.windowing.context}. Give more text, "
                        "or use a shorter context or another protocol."
                    )
                committed = set() if rescore else store.committed(assignment.folder)
                left = {shard for shard in planned.shards if shard.name not in committed}
                replaces = stored.get(evaluation.id, {}).get("created_at")
                tasks.append(crews.Task(evaluation, assignment, planned, left, replaces))

            runner = scheduler.Scheduler(job, store, resources, landmarks, progress)
            yield _Work(store, runner, evaluations, stored, tasks, failures)


def _outlook(work: _Work, total: int, left: int) -> str:
    stored = len({e.id for e in work.evaluations}) - len(work.tasks) - len(work.failures)
    parts = [f"{stored} evaluation(s) already stored"] if stored else []
    if left < total:
        parts.append(f"resuming after {total - left:,} tokens")
    parts.append(f"{left:,} tokens to score" if left else "nothing to score")
    return "; ".join(parts).capitalize() + "."


def _listed(evaluations: list[Evaluation], failures: dict[str, str]) -> str:
    return "\n".join(f"{e} failed: {failures[e.id]}" for e in evaluations if e.id in failures)
