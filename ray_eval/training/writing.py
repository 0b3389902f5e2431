"""Puts a live model's results in the store, and tells trackers. Training goes on if that fails."""

from collections import deque

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.pipeline.conclusion import conclude
from ray_eval.report.findings import regression_notes
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Job
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.run_record import RunRecord
from ray_eval.steps.stored import Stored
from ray_eval.store.copying import copy_result
from ray_eval.store.opening import open_store
from ray_eval.store.store import Row
from ray_eval.training.steps import Scored


class Writer:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress, self._tracking = job, progress, Tracking(job.track, progress)
        self._waiting: deque[Scored] = deque()

    def write(self, scored: Scored) -> list[Row] | None:
        """Its rows as the store has them, or None if they have to wait for the next call."""
        self._waiting.append(scored)
        try:
            while self._waiting:
                rows = self._write(self._waiting[0])
                self._waiting.popleft()
        except (InputError, EvaluationError, OSError) as error:
            self._progress.note(
                f"Warning: the results of {len(self._waiting)} call(s) are not stored yet, and the "
                f"next call tries again. {summarize(error)}"
            )
            return None
        return rows

    def _write(self, scored: Scored) -> list[Row]:
        job, progress, evaluations = self._job, self._progress, scored.evaluations
        store = open_store(job.out, job.patience, writes=True)
        with RunRecord(job, store, progress, []) as record:
            for evaluation in Stored(job, store, False).lacking(evaluations):
                copy_result(scored.store, store, evaluation.id)
            record.tokens_scored.update({t.evaluation.id: t.plan.targets for t in scored.tasks})
            outcomes = Outcomes({evaluation.id for evaluation in evaluations})
            ended = conclude(job, evaluations, [], outcomes, record, store, progress)
        for note in regression_notes(ended.regressions):
            progress.note(note)
        self._tracking.log(ended.results, store)
        return [result.to_row() for result in ended.results]
