"""Runs a job again whenever a checkpoint lands, on an executor that it keeps."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn, cast

from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.progress import Progress
from ray_eval.executors.sizing import device_here
from ray_eval.models.fleet import NothingMatches
from ray_eval.models.watching import Watcher
from ray_eval.pipeline.conclusion import Conclusion
from ray_eval.pipeline.run import run_once
from ray_eval.pipeline.starting import limits_of, started
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.executor import Executor
from ray_eval.steps.resolve import Resolved
from ray_eval.steps.stored import Stored

RETRY_SECONDS = 60


def follow(job: Job, verbose: bool, tell: Callable[[Conclusion], None]) -> NoReturn:
    """`tell` gets each run's conclusion, with only the results that are new to it."""
    if job.gate:
        raise InputError("A gate judges a fixed set of candidates. Remove --follow.")
    progress, watcher, told = Progress(), Watcher(job.models), set[tuple[str, str]]()
    with ExitStack() as held:
        tracking = held.enter_context(closing(Tracking(job.track, progress)))
        kept, scored = _Kept(job, progress, verbose, held), set[str]()
        while True:
            progress.restart()
            patience = float("inf")
            try:
                with progress:
                    ended = run_once(job, progress, kept.context_for, tracking)
            except NothingMatches as error:
                progress.note(f"{error} Waiting for one.", once=True)
            except (InputError, EvaluationError) as error:
                if not told:  # the job itself may be wrong
                    raise
                progress.note(f"Error: {error} It is tried again in {RETRY_SECONDS} s.")
                patience = RETRY_SECONDS
            else:
                rows = {(row.evaluation_id, row.model): row for row in ended.results}
                tell(replace(ended, results=[row for key, row in rows.items() if key not in told]))
                told, scored = told | rows.keys(), {row.model for row in ended.results}
                progress.note("Waiting for checkpoints. Ctrl-C stops.")
            watcher.wait(scored, patience)


class _Kept:
    """Starts the executor once there is a model to choose it by."""

    def __init__(self, job: Job, progress: Progress, verbose: bool, held: ExitStack) -> None:
        self._job, self._progress, self._verbose, self._held = job, progress, verbose, held
        self._context: Context | None = None

    @contextmanager
    def context_for(self, resolved: Resolved) -> Iterator[Context]:
        job, evaluations = self._job, resolved.evaluations
        if self._context:
            self._context.executor.check_files(evaluations)
            new: Any = {"limits": limits_of(evaluations), "tokens_scored": Counter()}
            yield replace(self._context, stored=Stored(job, resolved.store, False), **new)
        elif not evaluations:
            with started(job, resolved, self._progress, False, self._verbose) as context:
                yield context
        else:
            # A fault on a GPU would leave this process useless to every checkpoint after it.
            if job.executor == "auto" and device_here(job) == "gpu":
                job = job.model_copy(update={"executor": "ray"})
            start = started(job, resolved, self._progress, False, self._verbose, goes_on=True)
            context = self._held.enter_context(start)
            self._context = replace(context, executor=cast(Executor, _Warm(context.executor)))
            yield replace(self._context, tokens_scored=Counter())


class _Warm:
    """An executor to which more always follows."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def score(self, tasks: list[Task], *, more_follow: bool = True) -> None:
        self._executor.score(tasks, more_follow=True)
