"""Logs each result once to each tracker. What fails is left for later, and costs no result."""

import importlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ray_eval.core.errors import summarize
from ray_eval.core.fingerprints import digest
from ray_eval.core.progress import Progress
from ray_eval.report.trackers.points import Point, Tracker, run_of, values_of
from ray_eval.store.store import Row, Store
from ray_eval.store.tracking import Ledger

_CLASSES = {"tensorboard": "TensorBoard", "wandb": "Wandb", "mlflow": "Mlflow"}
_REST = 20  # times as long as a failure took, so that one that hangs takes 5% of the time
_SECRET = re.compile("KEY|TOKEN|PASSWORD|SECRET")


@dataclass
class _Feed:
    """One tracker, and what it has yet to be given."""

    name: str
    tracker: Tracker | None = None
    waiting: dict[str, Row] = field(default_factory=dict)
    rests_until: float = 0


class Tracking:
    def __init__(self, names: Iterable[str], progress: Progress) -> None:
        self._feeds, self._progress = [_Feed(name) for name in dict.fromkeys(names)], progress

    def log(self, results: Sequence[Row], store: Store) -> None:
        for feed in self._feeds:
            feed.waiting |= {_key(row): row for row in results}
            if feed.waiting and (began := time.monotonic()) >= feed.rests_until:
                self._progress.status(f"Logging to {feed.name}")
                try:
                    _log(feed, store)
                except Exception as error:  # each library has errors of its own
                    feed.rests_until = began + (1 + _REST) * (time.monotonic() - began)
                    self._warn(feed.name, error)

    def close(self) -> None:
        for feed in self._feeds:
            try:
                if feed.tracker:
                    feed.tracker.close()
            except Exception as error:
                self._warn(feed.name, error)

    def _warn(self, name: str, error: Exception) -> None:
        is_missing = isinstance(error, ModuleNotFoundError)
        fault = f"install 'ray-eval[{name}]'" if is_missing else _without_secrets(error)
        self._progress.note(
            f"Warning: {name} was not given every result ({fault}). They are stored, and are "
            "logged later.",
            once=True,
        )


def _log(feed: _Feed, store: Store) -> None:
    if not feed.tracker:
        module = importlib.import_module(f"{__package__}.{feed.name}")
        feed.tracker = getattr(module, _CLASSES[feed.name])(store)
    assert feed.tracker
    ledger = Ledger(store, f"{feed.name}-{digest(feed.tracker.destination)[:16]}")
    runs: dict[str, list[Row]] = {}
    for key in feed.waiting.keys() - ledger.keys():
        runs.setdefault(run_of(feed.waiting[key]), []).append(feed.waiting[key])
    for run, rows in sorted(runs.items()):
        rows.sort(key=lambda row: (row["step"] or 0, row["listed_at"]))
        domains = store.each(lambda row: store.rows("domains", row["evaluation_id"]), rows)
        points = [
            Point(row["step"] or 0, row["created_at"], values_of(row, own))
            for row, own in zip(rows, domains, strict=True)
        ]
        feed.tracker.log(run, digest([ledger.store_key(), run])[:16], points)
        store.each(ledger.add, map(_key, rows))
    feed.waiting.clear()


def _key(result: Row) -> str:
    return digest([result["evaluation_id"], result["corpus"], run_of(result), result["step"]])[:16]


def _without_secrets(error: Exception) -> str:
    """A library may repeat its server's address, or the key that was refused."""
    told = re.sub(r"(?<=://)\S*@|(?<=\S)\?\w+=\S+", "", str(error))
    for secret in (v for name, v in os.environ.items() if _SECRET.search(name) and len(v) > 5):
        told = told.replace(secret, "…")
    return f"{type(error).__name__}: {summarize(Exception(told)).partition(': ')[2]}"
