"""Runs a job again whenever a checkpoint lands, on an executor that it keeps."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NoReturn

from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.progress import Progress
from ray_eval.executors.sizing import device_here
from ray_eval.models.fleet import NothingMatches
from ray_eval.models.watching import Watcher
from ray_eval.pipeline.conclusion import Conclusion
from ray_eval.pipeline.run import run_once
from ray_eval.pipeline.starting import count_models, started
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job, is_served
from ray_eval.steps.context import Context
from ray_eval.steps.resolve import Resolved
from ray_eval.steps.stored import Stored

RETRY_SECONDS = 60


def follow(
    job: Job, verbose: bool, tell: Callable[[Conclusion], None], launch_id: str | None = None
) -> NoReturn:
    """`tell` gets each run's conclusion, with only the results that are new to it."""
    if job.gate:
        raise InputError("A gate judges a fixed set of candidates. Remove --follow.")
    if any(map(is_served, job.models)):
        raise InputError(
            "--follow watches files, and a server has none. Run its job on a schedule."
        )
    progress = Progress()
    watcher = Watcher(job.models)
    told: set[tuple[str, str]] = set()
    scored: set[str] = set()
    with ExitStack() as held:
        tracking = held.enter_context(closing(Tracking(job.track, progress)))
        executor = _KeptExecutor(job, progress, verbose, held)
        while True:
            progress.restart()
            patience = math.inf
            try:
                with progress:
                    ended = run_once(
                        job, progress, executor.context_for, tracking, launch_id=launch_id
                    )
            except NothingMatches as error:
                progress.note(f"{error} Waiting for one.", once=True)
            except (InputError, EvaluationError) as error:
                if not told:  # the job itself may be wrong
                    raise
                progress.note(f"Error: {error} It is tried again in {RETRY_SECONDS} s.")
                patience = RETRY_SECONDS
            else:
                results = {(one.evaluation_id, one.model): one for one in ended.results}
                tell(replace(ended, results=[results[key] for key in results if key not in told]))
                told |= results.keys()
                scored = {result.model for result in ended.results}
                progress.note("Waiting for checkpoints. Ctrl-C stops.")
            watcher.wait(scored, patience)


class _KeptExecutor:
    """Starts the executor once there is a model to choose it by, and keeps it for later runs."""

    def __init__(self, job: Job, progress: Progress, verbose: bool, held: ExitStack) -> None:
        self._job = job
        self._progress = progress
        self._verbose = verbose
        self._held = held
        self._context: Context | None = None

    @contextmanager
    def context_for(self, resolved: Resolved) -> Iterator[Context]:
        job = self._job
        if self._context:
            self._context.executor.check_files(resolved.evaluations)
            yield replace(
                self._context,
                stored=Stored(job, resolved.store, False),
                model_count=count_models(resolved.evaluations),
                # `clean` may have run since, so it looks again for what is in the store.
                corpora={},
                tokens_scored=Counter(),
            )
        elif not resolved.evaluations:
            with started(job, resolved, self._progress, False, self._verbose) as context:
                yield context
        else:
            # A fault on a GPU would leave this process useless to every checkpoint after it.
            if job.executor == "auto" and device_here(job) == "gpu":
                job = job.model_copy(update={"executor": "ray"})
            start = started(job, resolved, self._progress, False, self._verbose, goes_on=True)
            self._context = self._held.enter_context(start)
            yield self._context
