"""Finds the series that a training run belongs to, and sets aside the steps that it abandons."""

import itertools
import uuid
from collections import defaultdict
from dataclasses import replace

import polars as pl

from ray_eval.core.files import InMemory
from ray_eval.core.progress import Progress
from ray_eval.models.live import LIVE_MODULE
from ray_eval.store.claims import claim_series, release_series
from ray_eval.store.identity import selection_of, source_of
from ray_eval.store.index import indexed_results, note_change
from ray_eval.store.records import Result
from ray_eval.store.store import Store

DEFAULT_SERIES = "training"


class TrainingRun:
    """Follows one evaluator's steps. It reads the store only where the run starts or goes back."""

    def __init__(self, series: str, progress: Progress) -> None:
        self.series = series
        self._is_default = series == DEFAULT_SERIES
        self._progress = progress
        self._revisions: dict[int, str] = {}  # by step
        self._previous: int | None = None
        self._claim: str | None = None

    def place(self, results: list[Result], start: int | None, store: Store) -> None:
        """Settles `series` for a call's results, before they are stored.

        `start` is the step that training began from, if the caller has said so since its last call.
        """
        step = results[0].step
        if step is None:
            return
        if start is not None or self._goes_back(step, results[0].revision):
            self._begin(results, step, start, store)
        self._revisions[step] = results[0].revision
        self._previous = step

    def stored(self, store: Store) -> None:
        """Gives up its claim to a new series, whose results now show that the name is taken."""
        if self._claim:
            release_series(store, self.series, self._claim)
            self._claim = None

    def _goes_back(self, step: int, revision: str) -> bool:
        """A step that merely comes late, or is shown again as it was, abandons nothing."""
        if self._previous is None:
            return True
        if step == self._previous or step not in self._revisions:
            return False
        return step == 0 or revision != self._revisions[step]

    def _begin(self, results: list[Result], step: int, start: int | None, store: Store) -> None:
        runs = self._stored_runs(store)
        if self._is_default:
            continued = [name for name, own in runs.items() if _continues(own, results, start)]
            ids = {result.evaluation_id for result in results}

            def likelihood(name: str) -> tuple[object, ...]:
                has_these_weights = any(one.evaluation_id in ids and step for one in runs[name])
                is_own = name == self.series and self._previous is not None
                return is_own, has_these_weights, runs[name][-1].listed_at

            self.series = max(continued, key=likelihood) if continued else self._new_name(store)
            if self.series != DEFAULT_SERIES:
                self._progress.note(f"This run's results are in the series {self.series}.")

        first_new = step
        if start is not None:
            first_new = min(start + 1, step) if start else 0
        self._set_aside(runs.get(self.series, []), results, first_new, store)
        kept = {known: self._revisions[known] for known in self._revisions if known < first_new}
        self._revisions = kept

    def _stored_runs(self, store: Store) -> dict[str, list[Result]]:
        """Returns the live results of each series that it may belong to, oldest first."""
        series = pl.col("series")
        is_candidate = series == self.series
        if self._is_default:
            is_candidate = series.str.contains(rf"^{DEFAULT_SERIES}(-\d+)?$")
        index = indexed_results(store).filter(is_candidate, model_source=LIVE_MODULE)
        runs = defaultdict(list)
        for result in Result.from_frame(index.drop_nulls("step")):
            runs[result.series or ""].append(result)
        return runs

    def _new_name(self, store: Store) -> str:
        """Takes the first name that is free, even among runs that start at the same moment."""
        claim = uuid.uuid4().hex
        taken = _stored_series(store)
        for number in itertools.count(1):
            name = DEFAULT_SERIES if number == 1 else f"{DEFAULT_SERIES}-{number}"
            if name not in taken and claim_series(store, name, claim):
                taken = _stored_series(store)  # another run may have just given up its claim
                if name not in taken:
                    break
                release_series(store, name, claim)
        self._claim = claim
        return name

    def _set_aside(
        self, earlier: list[Result], results: list[Result], first_new: int, store: Store
    ) -> None:
        """Moves the steps from `first_new` on to a series of their own, where none is compared."""
        repeated = {(result.evaluation_id, result.step) for result in results}
        abandoned = [
            one
            for one in earlier
            if (one.step or 0) >= first_new
            and (one.evaluation_id, one.step) not in repeated
            and any(_is_same_check(one, result) for result in results)
        ]
        if not abandoned:
            return
        first = min(one.step or 0 for one in abandoned)
        aside = f"{self.series} (abandoned from step {first})"
        store.each(store.relabel, [replace(one, series=aside) for one in abandoned])
        note_change(store, self.series)
        self._progress.note(
            f"The run goes back to step {first} of {self.series}. The earlier results from there "
            f"on are now in the series '{aside}'."
        )


def _continues(earlier: list[Result], results: list[Result], start: int | None) -> bool:
    """Says whether results can belong to a stored run, and so do not start over."""
    step = results[0].step or 0
    steps = [one.step or 0 for one in earlier]
    if start or (start is None and step > min(steps)):
        return True
    # A run may have several evaluators, each with its own corpora.
    is_repeat = any(_is_same_check(one, result) for one in earlier for result in results)
    return max(steps) <= step and not is_repeat


def _is_same_check(a: Result, b: Result) -> bool:
    """Says whether both can be one evaluator's, even if the corpus was edited between them."""
    if (a.corpus, a.windowing, selection_of(a)) != (b.corpus, b.windowing, selection_of(b)):
        return False
    are_from_python = all(one.corpus_source.startswith(InMemory.url) for one in (a, b))
    is_same_text = a.corpus_fingerprint == b.corpus_fingerprint
    return is_same_text or are_from_python or source_of(a) == source_of(b)


def _stored_series(store: Store) -> set[str]:
    return set(indexed_results(store).drop_nulls("step")["series"])
