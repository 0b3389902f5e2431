"""Logs each result once to each tracker. What fails is left for later, and costs no result."""

import functools
import importlib
import operator
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from ray_eval.core.errors import summarize
from ray_eval.core.fingerprints import digest
from ray_eval.core.progress import Progress
from ray_eval.report.trackers.points import Point, Tracker, curve_of, run_of, values_of
from ray_eval.store.identity import kind_of
from ray_eval.store.index import indexed_results
from ray_eval.store.records import Domain, Result
from ray_eval.store.store import Store
from ray_eval.store.tracking import Ledger

_CLASSES = {"tensorboard": "TensorBoard", "wandb": "Wandb", "mlflow": "Mlflow"}
_BACKOFF = 20  # times as long as a failure took, so that a tracker that hangs takes 5% of the time
_SECRET = re.compile("KEY|TOKEN|PASSWORD|SECRET")


class _Curves:
    """Names curves. In each run, the kind of result that was logged first keeps the plain name."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._owners: dict[str, str] = {}

    def points(self, results: Sequence[Result]) -> list[Point]:
        store = self._ledger.store
        named = [(result, self._name(result)) for result in results]
        return store.each(lambda pair: _point(store, *pair), named)

    def _name(self, result: Result) -> str:
        curve = digest([run_of(result), curve_of(result)])[:16]
        if curve not in self._owners:
            owner = self._ledger.owner_of(curve)
            if owner is None:
                owner = kind_of(self._first_logged(result))
                self._ledger.give(curve, owner)
            self._owners[curve] = owner
        return curve_of(result, self._owners[curve])

    def _first_logged(self, result: Result) -> Result:
        """Looks for the start of a curve that was logged before owners were recorded."""
        for other in self._earlier_formats.get((run_of(result), curve_of(result)), []):
            if self._ledger.has(_key(other)):
                return other
        return result

    @functools.cached_property
    def _earlier_formats(self) -> dict[tuple[str, str], list[Result]]:
        by_curve: dict[tuple[str, str], list[Result]] = {}
        index = indexed_results(self._ledger.store)
        for result in Result.from_frame(index.filter(index["format"] < 3)):
            by_curve.setdefault((run_of(result), curve_of(result)), []).append(result)
        return by_curve


@dataclass
class _Queue:
    """Holds one tracker, and the results that it has yet to be given or to take back."""

    name: str
    tracker: Tracker | None = None
    waiting: dict[str, Result] = field(default_factory=dict)
    abandoned: dict[str, Result] = field(default_factory=dict)
    retry_at: float = 0

    def flush(self, store: Store) -> None:
        tracker = self.tracker or _open_tracker(self.name, store)
        self.tracker = tracker
        ledger = Ledger(store, f"{self.name}-{digest(tracker.destination)[:16]}")
        curves = _Curves(ledger)

        logged = compress(self.abandoned.values(), store.each(ledger.has, self.abandoned))
        for run, results in _by_run(logged):
            if tracker.withdraw(run, _run_key(ledger, run), curves.points(results)):
                store.each(ledger.remove, map(_key, results))
        self.abandoned.clear()

        are_shown = store.each(functools.partial(self._is_shown, ledger), self.waiting.values())
        new = compress(self.waiting.values(), map(operator.not_, are_shown))
        for run, results in _by_run(new):
            tracker.log(run, _run_key(ledger, run), curves.points(results))
            store.each(ledger.add, map(_key, results))
            last = {_point_key(result): _key(result) for result in results}
            store.each(lambda pair: ledger.put_at(*pair), last.items())
        self.waiting.clear()

    def _is_shown(self, ledger: Ledger, result: Result) -> bool:
        """A name that goes back to earlier weights is logged again, for its curve to end there."""
        if not ledger.has(_key(result)):
            return False
        last = ledger.last_at(_point_key(result))
        return last is None or last in self.waiting


class Tracking:
    def __init__(self, names: Iterable[str], progress: Progress) -> None:
        self._queues = [_Queue(name) for name in dict.fromkeys(names)]
        self._progress = progress

    def withdraw(self, results: Sequence[Result]) -> None:
        """Takes them off their curves when the next results are logged, where a tracker can."""
        for queue in self._queues:
            for result in results:
                queue.waiting.pop(_key(result), None)
                queue.abandoned[_key(result)] = result

    def log(self, results: Sequence[Result], store: Store) -> None:
        for queue in self._queues:
            queue.waiting |= {_key(result): result for result in results}
            began = time.monotonic()
            if not queue.waiting or began < queue.retry_at:
                continue
            self._progress.status(f"Logging to {queue.name}")
            try:
                queue.flush(store)
            except Exception as error:  # each library has errors of its own
                queue.retry_at = began + (1 + _BACKOFF) * (time.monotonic() - began)
                self._warn(queue.name, error)

    def close(self) -> None:
        for queue in self._queues:
            try:
                if queue.tracker:
                    queue.tracker.close()
            except Exception as error:
                self._warn(queue.name, error)

    def _warn(self, name: str, error: Exception) -> None:
        is_missing = isinstance(error, ModuleNotFoundError)
        fault = f"install 'ray-eval[{name}]'" if is_missing else _without_secrets(error)
        self._progress.note(
            f"Warning: {name} was not given every result ({fault}). They are stored, and are "
            "logged later.",
            once=True,
        )


def _open_tracker(name: str, store: Store) -> Tracker:
    module = importlib.import_module(f"{__package__}.{name}")
    tracker: Tracker = getattr(module, _CLASSES[name])(store)
    return tracker


def _by_run(results: Iterable[Result]) -> list[tuple[str, list[Result]]]:
    runs: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: (result.step or 0, result.listed_at)):
        runs.setdefault(run_of(result), []).append(result)
    return sorted(runs.items())


def _run_key(ledger: Ledger, run: str) -> str:
    return digest([ledger.store_key(), run])[:16]


def _point(store: Store, result: Result, curve: str) -> Point:
    domains = [Domain.from_row(row) for row in store.rows("domains", result.evaluation_id)]
    return Point(result.step or 0, result.listed_at, values_of(result, curve, domains))


def _key(result: Result) -> str:
    return digest([result.evaluation_id, result.corpus, run_of(result), result.step])[:16]


def _point_key(result: Result) -> str:
    return digest([run_of(result), curve_of(result), kind_of(result), result.step])[:16]


def _without_secrets(error: Exception) -> str:
    """Describes an error, which may repeat its server's address or the key that was refused."""
    message = re.sub(r"(?<=://)\S*@|(?<=\S)\?\w+=\S+", "", str(error))
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) > 5:
            message = message.replace(value, "…")
    return f"{type(error).__name__}: {summarize(Exception(message)).partition(': ')[2]}"
