"""One invocation's rows of `runs` and `outcomes`."""

import contextlib
import secrets
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

import polars as pl

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.models.fleet import Absent
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.store.files import StoreError
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Row, Store


class RunRecord:
    """Writes its row at once, so that a run that is killed has one too."""

    def __init__(self, job: Job, store: Store, progress: Progress, absent: list[Absent]) -> None:
        self._store, self._progress = store, progress
        self.id = f"{progress.started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.outcomes: list[Row] = [one._asdict() for one in absent]
        self.row: Row = {"run_id": self.id, "job": job.name, "host": socket.gethostname()}
        self.row |= {
            "started_at": progress.started_at,
            "status": "unfinished",
            "tokens_reused": None,
        }
        self.tokens_scored = Counter[str]()
        """By evaluation id."""

    def __enter__(self) -> Self:
        self._write(self._store)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._write(self._store)
            return
        if isinstance(error, Exception):
            status = "refused" if isinstance(error, InputError) else "failed"
            self.close(status, error=summarize(error))
        else:
            self.close("interrupted")
        with contextlib.suppress(StoreError):  # the store may be what is wrong
            self._write(replace(self._store, patience=0))

    def add(self, evaluations: Iterable[Evaluation], outcomes: Outcomes) -> None:
        failures = outcomes.failures
        unclaimed = set(outcomes.scored)  # under a second name it is reused
        for e in evaluations:
            outcome = "failed" if e.id in failures else "scored" if e.id in unclaimed else "reused"
            unclaimed.discard(e.id)
            self.outcomes.append(
                {"evaluation_id": e.id, "model": e.checkpoint.name, "corpus": e.corpus.name}
                | vars(e.windowing)
                | {"outcome": outcome, "reason": failures.get(e.id)}
            )

    def count_reused(self, results: Iterable[Row]) -> None:
        tokens = {row["evaluation_id"]: row["tokens"] for row in results}
        self.row["tokens_reused"] = (Counter(tokens) - self.tokens_scored).total()

    def close(self, status: str, **columns: object) -> None:
        counts, work = Counter(row["outcome"] for row in self.outcomes), self._progress.work
        self.row |= {name: counts[name] for name in ("scored", "reused", "failed", "waiting")} | {
            "ended_at": datetime.now(UTC),
            "status": status,
            "tokens": work.tokens,
            "tokens_per_second": work.tokens / work.seconds if work.seconds else None,
            "worker_hours": work.worker_seconds / 3600,
            **columns,
        }

    def _write(self, store: Store) -> None:
        for table, rows in ("outcomes", self.outcomes), ("runs", [self.row]):
            if rows:
                store.write_table(table, self.id, [pl.DataFrame(rows, SCHEMAS[table])])
