"""What the trainers' callbacks share."""

import warnings
from collections.abc import Sequence
from typing import Protocol

import polars as pl
from torch import nn

from ray_eval.analysis.scores import with_suites
from ray_eval.core.errors import BadScores
from ray_eval.report.trackers.points import curve_of, values_of
from ray_eval.store.files import StoreError
from ray_eval.store.identity import kind_of
from ray_eval.store.records import Result
from ray_eval.store.suites import ResolvedSuite


class Evaluate(Protocol):
    def __call__(self, model: nn.Module, step: int) -> pl.DataFrame: ...

    def start_from(self, step: int) -> None: ...

    def flush(self) -> None: ...


class Schedule:
    """Scores the first step, every so many, and the last, each once."""

    def __init__(self, evaluator: Evaluate, every: int, suites: Sequence[ResolvedSuite]) -> None:
        self._suites = suites
        self._evaluator = evaluator
        self._every = every
        self._done: int | None = None
        self._owners: dict[str, str] = {}  # by curve: the kind of result that has its plain name

    def begin(self, step: int) -> None:
        """A run that resumes has scored its step before."""
        self._evaluator.start_from(step)
        self._done = step or None

    def end(self) -> None:
        """Tries again to store what had to wait. A failure must not cost the trained model."""
        try:
            self._evaluator.flush()
        except StoreError as error:
            warnings.warn(str(error), stacklevel=1)

    def is_due(self, step: int, is_last: bool = False) -> bool:
        return step != self._done and (is_last or step % self._every == 0)

    def values(self, model: nn.Module, step: int, is_last: bool = False) -> dict[str, float]:
        """Returns none unless it is due. A diverged model is the trainer's to deal with."""
        if not self.is_due(step, is_last):
            return {}
        self._done = step
        try:
            rows = Result.from_frame(self._evaluator(model, step))
        except BadScores as error:
            warnings.warn(f"Step {step} has no result: {error}", stacklevel=1)
            return {}
        values: dict[str, float] = {}
        for row in with_suites(rows, self._suites):
            owner = self._owners.setdefault(curve_of(row), kind_of(row))
            values |= values_of(row, curve_of(row, owner))
        return values
