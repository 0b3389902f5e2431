"""Remembers what the next step is compared with, so that a call need not read the whole store."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from ray_eval.analysis.regressions import ChangeFinder
from ray_eval.pipeline.conclusion import Conclusion
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.index import last_change
from ray_eval.store.records import Result
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite


@dataclass(frozen=True)
class History:
    index: pl.DataFrame
    """The rows of the store's index for the last step, the best ones and the baseline."""
    series: str | None
    step: int
    settings: set[object]
    last_changes: dict[str, bytes | None]
    """The marks that jobs, and the evaluators of these results' series, had left by then."""

    @classmethod
    def after(
        cls,
        evaluations: list[Evaluation],
        ended: Conclusion,
        baseline: str | None,
        suites: list[ResolvedSuite],
        store: Store,
    ) -> Self | None:
        """Returns None if a later step's references cannot be told from this call's."""
        step = evaluations[0].checkpoint.given.step
        finder = ChangeFinder(store, ended.index, run_ids=[])
        references = finder.references_after(ended.results, baseline, suites)
        if step is None or references is None:
            return None
        listings = ["evaluation_id", "model", "corpus"]
        index = ended.index.join(
            Result.to_frame(references), listings, "semi", maintain_order="left"
        )
        series = {"", *(one.series or "" for one in references)}
        last_changes = {name: last_change(store, name) for name in series}
        return cls(
            index,
            evaluations[0].checkpoint.given.series,
            step,
            _settings(evaluations),
            last_changes,
        )

    def serves(self, evaluations: list[Evaluation], store: Store) -> bool:
        """Says whether these are the next step's, and nobody else has changed what they need."""
        step = evaluations[0].checkpoint.given.step
        return (
            step is not None
            and step > self.step
            and evaluations[0].checkpoint.given.series == self.series
            and _settings(evaluations) == self.settings
            and all(last_change(store, name) == mark for name, mark in self.last_changes.items())
        )


def _settings(evaluations: list[Evaluation]) -> set[object]:
    return {(one.corpus.fingerprint, one.windowing, one.dtype) for one in evaluations}
