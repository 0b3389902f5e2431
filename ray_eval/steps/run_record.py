"""Records one run of a job in the tables `runs` and `outcomes`."""

import contextlib
import secrets
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.models.fleet import Absent
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.store.files import StoreError
from ray_eval.store.records import Outcome, Result, Run, SuiteResult
from ray_eval.store.store import Store


class RunRecord:
    """Writes the run's row on entry and on exit, so that a run that is killed has one too."""

    def __init__(self, job: Job, store: Store, progress: Progress, absent: list[Absent]) -> None:
        self._store = store
        self._progress = progress
        self.id = f"{progress.started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.run = Run(
            run_id=self.id,
            job=job.name,
            host=socket.gethostname(),
            status="unfinished",
            started_at=progress.started_at,
            min_change=job.watch.min_change,
        )
        self.outcomes = [
            Outcome(model=model, outcome=state, reason=reason, verdict=_if_failed(state))
            for model, state, reason in absent
        ]
        self._rows: dict[tuple[str, str, str], int] = {}  # by the id and names of a result
        self.tokens_scored = Counter[str]()  # by evaluation id

    def __enter__(self) -> Self:
        self._write(self._store)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._write(self._store)
            return
        if isinstance(error, Exception):
            self.close("refused" if isinstance(error, InputError) else "failed")
            self.run = replace(self.run, error=summarize(error))
        else:
            self.close("interrupted")
        with contextlib.suppress(StoreError):  # the store may be what is wrong
            self._write(replace(self._store, patience=0))

    def add(self, evaluations: Iterable[Evaluation], outcomes: Outcomes) -> None:
        scored = set(outcomes.scored)
        for evaluation in evaluations:
            if evaluation.id in outcomes.failures:
                state = "failed"
            elif evaluation.id in scored:
                state = "scored"
                scored.remove(evaluation.id)  # under a second name it counts as reused
            else:
                state = "reused"
            outcome = Outcome(
                evaluation_id=evaluation.id,
                model=evaluation.checkpoint.name,
                revision=evaluation.checkpoint.fingerprint,
                corpus=evaluation.corpus.name,
                protocol=evaluation.windowing.protocol,
                context=evaluation.windowing.context,
                stride=evaluation.windowing.stride,
                outcome=state,
                reason=outcomes.failures.get(evaluation.id),
                verdict=_if_failed(state),
            )
            self._rows[evaluation.id, outcome.model, evaluation.corpus.name] = len(self.outcomes)
            self.outcomes.append(outcome)

    def judge(self, result: Result, verdict: str, reason: str | None) -> None:
        """Notes what the result's regression checks came to. A suite gets a row only for that."""
        if isinstance(result, SuiteResult):
            own = {"outcome": "combined", "verdict": verdict, "reason": reason, "revision": None}
            self.outcomes.append(Outcome.from_row(result.to_row() | own))
            return
        row = self._rows[result.evaluation_id, result.model, result.corpus]
        self.outcomes[row] = replace(self.outcomes[row], verdict=verdict, reason=reason)

    def count_reused(self, results: Iterable[Result]) -> None:
        tokens = Counter({result.evaluation_id: result.scored_tokens for result in results})
        self.run = replace(self.run, tokens_reused=(tokens - self.tokens_scored).total())

    def close(self, status: str) -> None:
        counts = Counter(one.outcome for one in self.outcomes)
        work = self._progress.work
        self.run = replace(
            self.run,
            status=status,
            ended_at=datetime.now(UTC),
            scored=counts["scored"],
            reused=counts["reused"],
            failed=counts["failed"],
            waiting=counts["waiting"],
            tokens=work.tokens,
            tokens_per_second=work.tokens / work.seconds if work.seconds else None,
            worker_hours=work.worker_seconds / 3600,
        )

    def _write(self, store: Store) -> None:
        if self.outcomes:
            store.write_table("outcomes", self.id, [Outcome.to_frame(self.outcomes)])
        store.write_table("runs", self.id, [Run.to_frame([self.run])])


def _if_failed(state: str) -> str | None:
    """Returns the one verdict that needs no comparison."""
    return state if state == "failed" else None
