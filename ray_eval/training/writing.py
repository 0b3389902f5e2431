"""Puts a live model's results in the store, and tells trackers. Training goes on if that fails."""

from collections import deque
from dataclasses import replace

import polars as pl

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.pipeline.conclusion import conclude
from ray_eval.report.findings import regression_notes
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.run_record import RunRecord
from ray_eval.steps.stored import Stored
from ray_eval.store.files import StoreError
from ray_eval.store.index import note_change
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from ray_eval.store.replacing import copy_result
from ray_eval.store.store import Store
from ray_eval.training.history import History
from ray_eval.training.live_job import LiveResult


class Writer:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._tracking = Tracking(job.track, progress)
        self._waiting: deque[list[LiveResult]] = deque()
        self._regressions: list[str] = []
        self._history: History | None = None

    def write(self, call: list[LiveResult]) -> list[Result] | None:
        """Returns its results as the store has them, or None if they have to wait."""
        self._waiting.append(call)
        try:
            return self._write_waiting()
        except (InputError, EvaluationError, OSError) as error:
            self._progress.note(
                f"Warning: the results of {len(self._waiting)} call(s) are not stored yet. The "
                f"next call tries again, and so does the end of training. {summarize(error)}"
            )
            return None

    def flush(self) -> None:
        """Stores the results that are waiting, or raises."""
        try:
            self._write_waiting()
        except (InputError, EvaluationError, OSError) as error:
            unstored = [live.result() for call in self._waiting for live in call]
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
            results = self._write(self._waiting[0])
            self._waiting.popleft()
        return results

    def _write(self, call: list[LiveResult]) -> list[Result]:
        job = self._job
        store = open_store(job.out, job.patience, writes=True)
        stored = Stored(job, store, rescore=False)
        evaluations = stored.answering([live.evaluation for live in call])
        known = self._known_for(evaluations, stored, store)
        self._history = None
        with RunRecord(job, store, self._progress, []) as record:
            for live, evaluation in zip(call, evaluations, strict=True):
                result = replace(live, evaluation=evaluation).result()
                record.tokens_scored[evaluation.id] = result.tokens
                if stored.is_missing(evaluation):
                    copy_result(live.store, live.provisional_id, store, result)
            outcomes = Outcomes({evaluation.id for evaluation in evaluations})
            ended = conclude(job, evaluations, [], outcomes, record, store, self._progress, known)
            # At once, since its changes are stored now, and a second try would find none.
            for note in regression_notes(ended.regressions):
                self._progress.note(note)
                self._regressions.append(note)
        note_change(store, ended.results[0].series or "")
        self._history = History.after(evaluations, ended, job.watch.baseline, store)
        self._tracking.log(ended.results, store)
        return ended.results

    def _known_for(
        self, evaluations: list[Evaluation], stored: Stored, store: Store
    ) -> pl.DataFrame | None:
        are_new = not any(map(stored.result, evaluations))
        history = self._history
        return history.index if history and are_new and history.serves(evaluations, store) else None
