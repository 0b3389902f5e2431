"""Puts a live model's results in the store, and tells trackers. Training goes on if that fails."""

import contextlib
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.scores import with_suites
from ray_eval.analysis.verdicts import REGRESSED
from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.models.fleet import Absent
from ray_eval.models.live import live_model
from ray_eval.pipeline.conclusion import Conclusion, conclude
from ray_eval.report.regressions import regression_notes, verdict_notes
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job, name_of
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.run_record import RunRecord
from ray_eval.steps.stored import Stored
from ray_eval.store.files import StoreError
from ray_eval.store.index import note_change
from ray_eval.store.leases import using
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from ray_eval.store.replacing import copy_result
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite
from ray_eval.training.history import History
from ray_eval.training.live_job import LiveResult
from ray_eval.training.series import TrainingRun


class _Call(NamedTuple):
    results: list[LiveResult]
    start: int | None
    """The step that training began from, if it has begun since the call before."""
    is_reported: bool = False
    """Whether an earlier try has passed on its regressions."""


class Writer:
    def __init__(self, job: Job, suites: list[ResolvedSuite], progress: Progress) -> None:
        self._job = job
        self._suites = suites
        self._progress = progress
        self._tracking = Tracking(job.track, progress)
        self._run = TrainingRun(job.models[0], suites, progress, self._tracking)
        self._start: int | None = None
        self._waiting: deque[_Call] = deque()
        self._regressions: list[str] = []
        self._history: History | None = None

    def start_from(self, step: int) -> None:
        self._start = step

    def write(self, call: list[LiveResult]) -> list[Result]:
        """Returns its results as the store has them, or as they are if they have to wait."""
        self._waiting.append(_Call(call, self._start))
        self._start = None
        try:
            return self._write_waiting()
        except (InputError, EvaluationError, OSError) as error:
            self._progress.note(
                f"Warning: the results of {len(self._waiting)} call(s) are not stored yet. The "
                f"next call tries again, and so does the end of training. {summarize(error)}"
            )
            return self._named(call)

    def write_failure(self, step: int | None, error: EvaluationError) -> None:
        """Records a call that gave no result, if the store can be reached."""
        job = self._current_job()
        model = live_model(job.models[0], self._run.series, step)
        absent = [Absent(name_of(model), "failed", summarize(error))]
        with contextlib.suppress(InputError, EvaluationError, OSError):
            store = open_store(job.out, job.patience, writes=True)
            with RunRecord(job, store, self._progress, absent) as record:
                conclude(job, [], absent, Outcomes(), record, store, self._progress)

    def flush(self) -> None:
        """Stores the results that are waiting, or raises."""
        try:
            self._write_waiting()
        except (InputError, EvaluationError, OSError) as error:
            unstored = [result for call in self._waiting for result in self._named(call.results)]
            raise StoreError(
                f"The results of {len(self._waiting)} call(s) are not stored. {summarize(error)}",
                Result.to_frame(unstored),
            ) from None

    def take_regressions(self) -> list[str]:
        """Returns a sentence for each that was found since it was last asked."""
        found = self._regressions
        self._regressions = []
        return found

    def _write_waiting(self) -> list[Result]:
        results: list[Result] = []
        while self._waiting:
            store = open_store(self._job.out, self._job.patience, writes=True)
            with using(store):
                results = self._write(self._waiting[0], store)
            self._waiting.popleft()
        return results

    def _named(self, call: list[LiveResult]) -> list[Result]:
        return [live.in_series(self._run.series).result() for live in call]

    def _current_job(self) -> Job:
        """A baseline that is a step of the asked series is this run's step, whatever its name."""
        watch = self._job.watch
        series, _, step = (watch.baseline or "").rpartition("/")
        if series == self._job.name:
            watch = watch.model_copy(update={"baseline": f"{self._run.series}/{step}"})
        return self._job.model_copy(update={"name": self._run.series, "watch": watch})

    def _write(self, waiting: _Call, store: Store) -> list[Result]:
        self._run.place(waiting.results, waiting.start, store)
        self._waiting[0] = waiting._replace(start=None)  # a second try must not start the run again
        call = [live.in_series(self._run.series) for live in waiting.results]
        job = self._current_job()
        stored = Stored(job, store, rescore=False)
        evaluations = stored.answering([live.evaluation for live in call])
        known = self._known_for(evaluations, stored, store)
        self._history = None
        with RunRecord(job, store, self._progress, []) as record:
            for live, evaluation in zip(call, evaluations, strict=True):
                result = replace(live, evaluation=evaluation).result()
                record.tokens_scored[evaluation.id] = result.scored_tokens
                if stored.is_missing(evaluation):
                    copy_result(live.store, live.provisional_id, store, result)
            outcomes = Outcomes({evaluation.id for evaluation in evaluations})
            ended = conclude(
                job,
                evaluations,
                [],
                outcomes,
                record,
                store,
                self._progress,
                known,
                suites=self._suites,
            )
            # At once, since the store may yet fail, and training must not go on until it is back.
            for note in () if waiting.is_reported else _regressions_in(ended):
                self._progress.note(note)
                self._regressions.append(note)
            self._waiting[0] = _Call(waiting.results, None, is_reported=True)
            for note in verdict_notes(ended.outcomes):
                self._progress.note(note)
        self._run.stored(ended.results, store)
        note_change(store, ended.results[0].series or "")
        self._history = History.after(evaluations, ended, job.watch.baseline, self._suites, store)
        self._tracking.log(with_suites(ended.results, self._suites), store)
        return ended.results

    def _known_for(
        self, evaluations: list[Evaluation], stored: Stored, store: Store
    ) -> pl.DataFrame | None:
        are_new = not any(map(stored.result, evaluations))
        history = self._history
        return history.index if history and are_new and history.serves(evaluations, store) else None


def _regressions_in(ended: Conclusion) -> list[str]:
    """Includes those that were reported before, or a restart would train on through them."""
    new = {change.evaluation_id for change in ended.regressions}
    return regression_notes(ended.regressions) + [
        f"Regression: {one.model} on {one.corpus} has regressed. {one.reason}"
        for one in ended.outcomes
        if one.verdict == REGRESSED and one.evaluation_id not in new
    ]
