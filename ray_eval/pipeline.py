"""A job from its description to its results."""

import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ray_eval.assignment import discard_leftovers, holds_all
from ray_eval.choosing import settle_without_ray
from ray_eval.corpus.in_memory import written_out
from ray_eval.errors import EvaluationError, InputError
from ray_eval.evaluation import Evaluation, distinct, expand
from ray_eval.files import Location
from ray_eval.fingerprints import sharing_memory
from ray_eval.gating.conclusion import conclude
from ray_eval.gating.pairs import Pair, pairs_of
from ray_eval.job import Job, temperatures_of
from ray_eval.jobfile import make_job, read_job
from ray_eval.models.fleet import Absent
from ray_eval.models.own import FACTORIES
from ray_eval.nightly import closing
from ray_eval.nightly.journal import Journal
from ray_eval.progress import Progress
from ray_eval.report.warnings import warnings_about
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Row, Store

if TYPE_CHECKING:
    from ray_eval.cluster.driver import Driver

_PLAN_COLUMNS = {"evaluation_id", "model", "corpus", "corpus_fingerprint", "protocol", "context"}
_PLAN_COLUMNS |= {"stride", "max_documents", "max_windows", "engine", "dtype"}


GivenJob = Job | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Outcome:
    results: list[Row]
    comparisons: list[Row]
    failures: str
    regressions: list[Row] = field(default_factory=list)
    summary: str = ""
    """As Markdown."""


def run(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """Scores what the store lacks, and returns the job's rows of the `results` table.

    The job is a `Job`, its keys in a dict, or the path of a job file. `rescore` scores stored
    evaluations afresh, and `verbose` shows Ray's and the engines' logs. Raises `InputError`
    before anything is scored, or `EvaluationError` once all that could finish has.
    """
    outcome = carry_out(_as_job(job), rescore, verbose)
    return _unless_failed(outcome, pl.DataFrame(outcome.results, SCHEMAS["results"]))


def gate(job: GivenJob, *, rescore: bool = False, verbose: bool = False) -> pl.DataFrame:
    """As `run`, for a job with a gate. Returns its rows of `comparisons`, each with a verdict."""
    outcome = carry_out(with_gate(_as_job(job)), rescore, verbose)
    return _unless_failed(outcome, pl.DataFrame(outcome.comparisons, SCHEMAS["comparisons"]))


def with_gate(job: Job) -> Job:
    if not job.gate:
        raise InputError("A gate needs a reference. Give --reference, or the job's key 'gate'.")
    return job


def carry_out(job: Job, rescore: bool, verbose: bool) -> Outcome:
    with Progress() as progress:
        evaluations, absent, store = _find(job, progress, rescore)
        with Journal(job, store, progress, absent) as journal:
            finished, pairs, failures = _score(
                job, evaluations, store, progress, journal, rescore, verbose
            )
            broken = (f"{a.model} failed: {a.reason}" for a in absent if a.outcome == "failed")
            failures = "\n".join(filter(None, [*broken, failures]))
            results, stored = closing.list_results(finished, store)
            for warning in warnings_about(results):
                progress.note(warning)
            comparisons = conclude(job.gate, pairs, store, not failures) if job.gate else []
            is_gated = any(row["verdict"] not in ("pass", None) for row in comparisons)
            status = "failed" if failures else "gated" if is_gated else "ok"
            listed = list(zip(finished, results, strict=True))
            told = closing.close(job, listed, stored, status, journal, store, progress)
    return Outcome(results, comparisons, failures, *told)


def _score(
    job: Job,
    evaluations: list[Evaluation],
    store: Store,
    progress: Progress,
    journal: Journal,
    rescore: bool,
    verbose: bool,
) -> tuple[list[Evaluation], list[Pair], str]:
    """The evaluations that have results, the pairs that are compared, and what failed."""
    if not evaluations:
        return [], [], ""
    if not rescore and (stored := _all_stored(job, evaluations, store)):
        progress.note("All results are stored; nothing to score.")
        journal.add(distinct(stored), set(), {})
        return distinct(stored), pairs_of(job, stored), ""
    with _driver(job, evaluations, store, progress, verbose) as driver:
        driver.score_and_reduce(driver.prepare_and_plan(rescore))
    journal.add(driver.evaluations, driver.scored, driver.reasons())
    return driver.finished(), driver.compared(), driver.list_failures()


def plan(job: Job, *, verbose: bool = False) -> list[Row]:
    """What `run` would score. It tokenizes, for `run` to reuse, and loads no weights."""
    with Progress() as progress:
        evaluations, _, store = _find(job, progress)
        with _driver(job, evaluations, store, progress, verbose) as driver:
            tasks = driver.prepare_and_plan(rescore=False)
    if driver.failures:
        raise EvaluationError(driver.list_failures())
    sizes = {key: (row["windows"], row["tokens"]) for key, row in driver.stored.items()}
    sizes |= {task.evaluation.id: (task.plan.windows, task.plan.targets) for task in tasks}
    left: Counter[str] = Counter()
    for task in tasks:
        left[task.evaluation.id] += task.tokens_left
    to_store = driver.bytes_to_store(tasks)
    return [
        {name: value for name, value in e.record().items() if name in _PLAN_COLUMNS}
        | dict(zip(("windows", "tokens"), sizes[e.id], strict=True))
        # Under a second name it is not scored again.
        | {"tokens_to_score": left.pop(e.id, 0), "bytes_to_store": to_store.pop(e.id, 0)}
        for e in driver.evaluations
    ]


def _as_job(job: GivenJob) -> Job:
    if isinstance(job, Job):
        return job
    return make_job(job) if isinstance(job, Mapping) else read_job(Path(job))


def _unless_failed(outcome: Outcome, rows: pl.DataFrame) -> pl.DataFrame:
    if outcome.failures:
        raise EvaluationError(outcome.failures, rows)
    return rows


def _find(
    job: Job, progress: Progress, rescore: bool = False
) -> tuple[list[Evaluation], list[Absent], Store]:
    progress.status("Finding models and corpora")
    # A factory may read files that we know nothing of.
    with sharing_memory(Location.parse(job.out) / "index" / "files.json", [FACTORIES] * rescore):
        evaluations, absent = expand(written_out(job))
        store = Store.open(job.out, job.patience, create=True)
    closing.check_baselines(job, evaluations, absent, store)
    for model, outcome, reason in absent:
        fate = "is left for the next run" if outcome == "waiting" else "cannot be scored"
        progress.note(f"{model} {fate}: {reason.rstrip('.')}.")
    return evaluations, absent, store


def _all_stored(job: Job, evaluations: list[Evaluation], store: Store) -> list[Evaluation] | None:
    """The evaluations, settled, if the job is for this machine and has nothing to score."""
    if job.address or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return None
    settled = settle_without_ray(job, evaluations) or []
    for result in store.each(store.result, {evaluation.id for evaluation in settled}):
        if not (result and holds_all(result, job.keep_tokens, temperatures_of(job))):
            return None
        if job.baselines and not store.has_table("baselines", result["evaluation_id"]):
            return None
        discard_leftovers(store, result)
    for pair in pairs_of(job, settled):
        if (comparison := store.comparison(pair.id)) is None:
            return None
        discard_leftovers(store, comparison)
    return settled


def _driver(
    job: Job, evaluations: list[Evaluation], store: Store, progress: Progress, verbose: bool
) -> AbstractContextManager["Driver"]:
    # Only now, so that a job that is refused or stored has not waited for Ray.
    from ray_eval.cluster.starting import start_driver

    return start_driver(job, evaluations, store, progress, verbose)
