"""Finds the series that a training run belongs to, and sets aside the steps that it abandons."""

import itertools
import uuid
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from ray_eval.analysis.pairable import unlike_settings
from ray_eval.analysis.scores import with_suites
from ray_eval.core.progress import Progress
from ray_eval.models.live import LIVE_MODULE
from ray_eval.report.trackers.tracking import Tracking
from ray_eval.spec.job import Model
from ray_eval.store.claims import claim_series, release_series
from ray_eval.store.files import StoreError
from ray_eval.store.identity import selection_of, source_of
from ray_eval.store.index import indexed_results, last_change, note_change
from ray_eval.store.recipes import ABANDONED
from ray_eval.store.records import Result
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite
from ray_eval.training.live_job import LiveResult

DEFAULT_SERIES = "training"


class TrainingRun:
    """Follows one evaluator's steps. It reads the index only where a run starts or goes back."""

    def __init__(
        self, labels: Model, suites: list[ResolvedSuite], progress: Progress, tracking: Tracking
    ) -> None:
        self.series = labels.series or DEFAULT_SERIES
        self._recipe = labels.recipe
        self._suites = suites
        self._tracking = tracking
        self._is_default = self.series == DEFAULT_SERIES
        self._progress = progress
        self._revisions: dict[int, str] = {}  # by step
        self._previous: int | None = None
        self._restored: int | None = None  # an earlier step that the last call showed unchanged
        self._own: set[tuple[str, int]] = set()  # the id and step of each result that led here
        self._last_abandoning: bytes | None = None
        self._claim: str | None = None
        self._made_at = datetime.now(UTC)

    def place(self, call: list[LiveResult], start: int | None, store: Store) -> None:
        """Settles `series` for a call's results, before they are stored.

        `start` is the step that training began from, if the caller has said so since its last call.
        """
        step = call[0].evaluation.checkpoint.given.step
        if step is None:
            return
        self._take_back(store)
        revision = call[0].revision
        is_unchanged = revision == self._revisions.get(step)
        newest = max(self._revisions, default=step)
        if start is None and self._restored and self._restored < step <= newest:
            start = None if is_unchanged else self._restored
        if start is not None or self._goes_back(step, revision):
            self._begin(call, step, start, store)
        self._revisions[step] = revision
        self._previous = step
        self._restored = step if is_unchanged else None

    def stored(self, results: list[Result], store: Store) -> None:
        """Gives up its claim to a new series, whose results now show that the name is taken."""
        self._own |= {(one.evaluation_id, one.step) for one in results if one.step is not None}
        if self._claim:
            release_series(store, self.series, self._claim)
            self._claim = None

    def _goes_back(self, step: int, revision: str) -> bool:
        """A step that merely comes late, or is shown again as it was, abandons nothing."""
        if self._previous is None:
            return True
        if step not in self._revisions:
            return False
        is_changed = revision != self._revisions[step]
        if step == 0:
            return is_changed or self._previous > 0
        # Other weights at the last step may be damage, so they are compared with the old ones.
        return is_changed and step != self._previous

    def _take_back(self, store: Store) -> None:
        """Undoes what another evaluator set aside, which took this run for one that had ended."""
        mark = last_change(store, _abandoned(self.series))
        if self._own and mark != self._last_abandoning:
            is_aside = pl.col("series").str.starts_with(_abandoned(self.series))
            aside = Result.from_frame(indexed_results(store).filter(is_aside))
            own = [one for one in aside if (one.evaluation_id, one.step) in self._own]
            if own:
                back = store.each(store.relabel, [replace(one, series=self.series) for one in own])
                note_change(store, self.series)
                self._tracking.log(with_suites(back, self._suites), store)
        self._last_abandoning = mark

    def _begin(self, call: list[LiveResult], step: int, start: int | None, store: Store) -> None:
        results = [live.result() for live in call]
        repeated = {(result.evaluation_id, step) for result in results}
        runs = self._stored_runs(store)
        if self._is_default:
            continued = {name: own for name, own in runs.items() if _continues(own, results, start)}
            is_going_on = self._previous is not None and self.series in continued
            if not is_going_on:
                self.series = _resumed_series(continued, results) or self._new_name(store)
            if self.series != DEFAULT_SERIES:
                self._progress.note(f"This run's results are in the series {self.series}.")

        # The step that it resumes from stays, so that weights which load wrongly are a regression.
        first_new = 0 if start == 0 else step
        if start and start <= step:
            first_new = start + 1
        stored = runs.get(self.series, [])
        later = [
            one
            for one in stored
            if (one.step or 0) >= first_new and (one.evaluation_id, one.step) not in repeated
        ]
        self._set_aside(self._on_its_text(later, call, store), store)
        kept = [one for one in stored if (one.step or 0) < first_new]
        self._revisions = {
            one.step or 0: one.revision for one in kept if _is_same_check(one, results[0])
        }
        self._own = {
            (one.evaluation_id, one.step or 0)
            for one in kept
            if any(_is_same_check(one, new) for new in results)
        }

    def _stored_runs(self, store: Store) -> dict[str, list[Result]]:
        """Returns the live results of each series that it may belong to, oldest first."""
        series = pl.col("series")
        is_candidate = series == self.series
        if self._is_default:
            is_candidate = series.str.contains(rf"^{DEFAULT_SERIES}(-\d+)?$")
            if self._recipe:  # it cannot be going on from another recipe's run
                is_candidate &= pl.col("recipe").fill_null(self._recipe) == self._recipe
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

    def _on_its_text(
        self, stored: list[Result], call: list[LiveResult], store: Store
    ) -> list[Result]:
        """Keeps those that its steps could be compared with, but none of a fellow evaluator's."""
        results = [live.result() for live in call]
        hashes = {one for live in call for one in _text_hashes(live.store, live.provisional_id)}

        def is_on_its_text(one: Result) -> bool:
            if any(_is_same_check(one, result) for result in results):
                return True
            alike = [result for result in results if not unlike_settings(one, result)]
            if not alike or one.listed_at > self._made_at:
                return False
            own = _text_hashes(store, one.evaluation_id)
            if None in own:
                return any(one.corpus == result.corpus for result in alike)
            return not own.isdisjoint(hashes)

        return list(itertools.compress(stored, store.each(is_on_its_text, stored)))

    def _set_aside(self, abandoned: list[Result], store: Store) -> None:
        """Moves results to a series of their own, where no later step is compared with them."""
        if not abandoned:
            return
        first = min(one.step or 0 for one in abandoned)
        aside = f"{_abandoned(self.series)} {first})"
        store.each(store.relabel, [replace(one, series=aside) for one in abandoned])
        note_change(store, self.series)
        note_change(store, _abandoned(self.series))
        self._tracking.withdraw(with_suites(abandoned, self._suites))
        self._progress.note(
            f"The run goes back to step {first} of {self.series}. The earlier results from there "
            f"on are now in the series '{aside}'."
        )


def _abandoned(series: str) -> str:
    """Returns how the names of the series with its abandoned steps begin."""
    return series + ABANDONED


def _continues(earlier: list[Result], results: list[Result], start: int | None) -> bool:
    """Says whether results can belong to a stored run, and so do not start over."""
    step = results[0].step or 0
    steps = [one.step or 0 for one in earlier]
    if start or (start is None and step > min(steps)):
        return True
    # A run may have several evaluators, each with its own corpora.
    is_repeat = any(_is_same_check(one, result) for one in earlier for result in results)
    return max(steps) <= step and not is_repeat


def _resumed_series(runs: dict[str, list[Result]], results: list[Result]) -> str | None:
    """Returns the run that these results go on from, unless that is in doubt.

    A wrong guess would raise false alarms, and set another run's steps aside.
    """
    result = results[0]
    step = result.step or 0
    newest_first = sorted(runs, key=lambda name: runs[name][-1].listed_at, reverse=True)
    repeated = {(one.evaluation_id, step) for one in results}
    for name in newest_first:
        if any((one.evaluation_id, one.step) in repeated for one in runs[name]):
            return name

    last: dict[str, Result] = {}  # of each run: the step that it would go on from
    for name in newest_first:
        own = (one for one in runs[name] if (one.step or 0) < step and _is_same_check(one, result))
        if found := max(own, key=lambda one: one.step or 0, default=None):
            last[name] = found
    if not last:
        return next(iter(newest_first), None)

    # The run that was written last is the likeliest, unless one that got as far has a nearer loss.
    # A loss above all of theirs is a rise whichever run it is, and a new name would hide that.
    newest = next(iter(last))
    reached = last[newest].step or 0
    rivals = [name for name in last if any((one.step or 0) >= reached for one in runs[name])]
    rises = [result.mean_loss - last[name].mean_loss for name in rivals]
    return newest if abs(rises[0]) == min(map(abs, rises)) or min(rises) > 0 else None


def _is_same_check(a: Result, b: Result) -> bool:
    """Says whether both can be one evaluator's, even if the file was edited between them."""
    if (a.corpus, a.windowing, selection_of(a)) != (b.corpus, b.windowing, selection_of(b)):
        return False
    return a.corpus_fingerprint == b.corpus_fingerprint or source_of(a) == source_of(b)


def _text_hashes(store: Store, evaluation_id: str) -> set[int | None]:
    """Returns only None for a result that is damaged, or of a format that kept no hashes."""
    try:
        return set(store.read_table("documents", evaluation_id)["text_hash"])
    except StoreError:
        return {None}


def _stored_series(store: Store) -> set[str]:
    return set(indexed_results(store).drop_nulls("step")["series"])
