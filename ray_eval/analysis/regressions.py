"""Compares each new result with those before it. See docs/fleets.md."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.earlier import EarlierResults, is_predecessor
from ray_eval.analysis.pairing import paired_questions, paired_spans
from ray_eval.core.errors import InputError
from ray_eval.stats import changes as stats
from ray_eval.stats.answers import paired_answers
from ray_eval.store.files import StoreError
from ray_eval.store.records import Change, Result
from ray_eval.store.store import Store


class _Scope(NamedTuple):
    """Names all the text, or one domain. The documents without a domain have the domain None."""

    is_overall: bool
    domain: str | None = None


_OVERALL = _Scope(is_overall=True)


class ChangeFinder:
    """Counts a pair as new until its changes are stored, so an interrupted run loses none."""

    def __init__(self, store: Store, index: pl.DataFrame, run_ids: list[str] | None = None) -> None:
        """It reads the changes of these runs, or else of all."""
        self.warnings: list[str] = []
        self._store = store
        self._index = index
        self._losses = functools.cache(self._read_losses)
        self._accuracies = functools.cache(self._read_accuracies)
        # By the ids of a result and its reference: when the result that was compared was listed.
        self._compared: dict[str, dict[str, datetime]] = {}
        run_ids = store.keys("changes") if run_ids is None else run_ids
        for pairs in store.each(self._read_pairs, sorted(run_ids)):
            for result_id, reference_id, listed_at in pairs:
                self._compared.setdefault(result_id, {})[reference_id] = listed_at
        self._reference_ids = {key for references in self._compared.values() for key in references}

    def find(
        self, results: Sequence[Result], baselines: Sequence[str | None], min_change: float
    ) -> list[Change]:
        """Returns the changes that no earlier run has stored. Each result may have a baseline."""
        earlier = EarlierResults(self._index, results, filter(None, baselines))
        changes: list[Change] = []
        for result, baseline in zip(results, baselines, strict=True):
            try:
                changes += self._changes_of(result, baseline, earlier)
            except StoreError as error:
                self.warnings.append(f"{result.model} was not compared: {error}")
        # The step before is often the best so far too, and that is one statistical test.
        tests = {_test_key(change): change.to_row() for change in changes}
        flags = dict(zip(tests, stats.regressions(list(tests.values()), min_change), strict=True))
        return [
            replace(change, is_regression=flags[_test_key(change)], min_change=min_change)
            for change in changes
        ]

    def save(self, changes: Sequence[Change], run_id: str) -> None:
        if changes:
            self._store.write_table("changes", run_id, [Change.to_frame(changes)])

    def references_after(self, results: list[Result], baseline: str | None) -> list[Result] | None:
        """Returns all that their series' next step can be compared with, if they are its newest."""
        earlier = EarlierResults(self._index, results, [baseline] if baseline else [])
        references = []
        for result in results:
            pinned = earlier.baseline(baseline, result) if baseline else None
            if not earlier.is_newest(result) or (baseline and not pinned):
                return None
            if earlier.replaced_by(result):  # only this step is compared with what it replaced
                return None
            series = [*earlier.before(result), result]
            try:
                domains = {domain for one in series for domain in self._losses(one.evaluation_id)}
                for scope in _OVERALL, *(_Scope(False, domain) for domain in domains):
                    references += self._best(series, scope)
            except StoreError:
                return None
            references += [result, pinned] if pinned else [result]
        return references

    def _changes_of(
        self, result: Result, baseline: str | None, earlier: EarlierResults
    ) -> list[Change]:
        compared = self._compared.get(result.evaluation_id, {})
        if earlier.replaced_by(result):  # a name that goes back to earlier weights is news again
            compared = {key: time for key, time in compared.items() if time >= result.listed_at}
        done = {result.evaluation_id, *compared}

        before = [other for other in earlier.before(result) if not self._came_after(other, result)]
        if compared and before and before[-1].evaluation_id in done:
            before = []  # only a step that arrives late is compared with an old result

        # A new baseline would otherwise raise an alarm for each step of the past.
        is_new = not compared and result.evaluation_id not in self._reference_ids
        baselines = []
        if baseline and (is_new or earlier.is_newest(result)):
            baselines = self._baseline(baseline, result, earlier)
        if all(other.evaluation_id in done for other in [*before, *baselines]):
            return []

        changes = []
        measured: dict[str, dict[_Scope, Change]] = {}
        for scope in self._scopes(result):
            references = [
                *(("previous", other) for other in before[-1:]),
                *(("best", other) for other in self._best(before, scope)),
                *(("baseline", other) for other in baselines),
            ]
            for against, reference in references:
                key = reference.evaluation_id
                if key in done:
                    continue
                if key not in measured:
                    measured[key] = self._measure(reference, result)
                if scope in measured[key]:
                    change = measured[key][scope]
                    changes.append(replace(change, against=against, reference=reference.model))
        return changes

    def _scopes(self, result: Result) -> list[_Scope]:
        domains = self._losses(result.evaluation_id)
        if len(domains) < 2:
            return [_OVERALL]
        return [_OVERALL, *(_Scope(False, domain) for domain in domains)]

    def _came_after(self, other: Result, result: Result) -> bool:
        """Keeps the order that models without steps once had, when the later one is absent."""
        if result.step is not None or other.model == result.model:
            return False
        return result.evaluation_id in self._compared.get(other.evaluation_id, {})

    def _baseline(self, name: str, result: Result, earlier: EarlierResults) -> list[Result]:
        baseline = earlier.baseline(name, result)
        if baseline is None:
            self.warnings.append(
                f"The baseline {name} has no result on {result.corpus} under "
                f"{result.protocol_label}, so nothing was compared with it there. Score it with "
                "these settings."
            )
            return []
        return [] if is_predecessor(baseline, result) else [baseline]

    def _best(self, results: list[Result], scope: _Scope) -> list[Result]:
        """Finds the best in each domain, or decay in one would hide behind progress in others."""

        def loss(result: Result) -> float:
            if scope.is_overall:
                return _bits_per_byte(result.bpb.value, result.nll, result.bytes)
            return self._losses(result.evaluation_id).get(scope.domain, math.inf)

        def accuracy(result: Result) -> float:
            if scope.is_overall:
                return result.answers.acc.value or 0
            return self._accuracies(result.evaluation_id).get(scope.domain, 0)

        if not results:
            return []
        best = [min(results, key=loss)]
        if best[0].is_task:  # its accuracy may decay while its loss improves
            best.append(max(reversed(results), key=accuracy))
        return list({result.evaluation_id: result for result in best}.values())

    def _measure(self, reference: Result, result: Result) -> dict[_Scope, Change]:
        try:
            spans, documents, _, share = paired_spans(reference, result, self._store)
        except InputError as error:
            self.warnings.append(str(error))
            return {}
        figures = {scope: stats.change(rows) for scope, rows in _by_scope(spans).items()}
        if result.is_task:
            ids = reference.evaluation_id, result.evaluation_id
            for scope, rows in _by_scope(paired_questions(*ids, documents, self._store)).items():
                figures[scope] |= paired_answers(rows)
        shared = result.to_row() | {
            "against": "previous",
            "reference": reference.model,
            "reference_id": reference.evaluation_id,
            "share_scored": share,
        }
        return {
            scope: Change.from_row(shared | scope._asdict() | own) for scope, own in figures.items()
        }

    def _read_accuracies(self, evaluation_id: str) -> dict[str | None, float]:
        return dict(self._store.read_table("task_domains", evaluation_id, ["domain", "acc"]).rows())

    def _read_losses(self, evaluation_id: str) -> dict[str | None, float]:
        table = self._store.read_table("domains", evaluation_id, ["domain", "bpb", "nll", "bytes"])
        rows = table.select("domain", "bpb", "nll", "bytes").rows()
        return {domain: _bits_per_byte(bpb, nll, size) for domain, bpb, nll, size in rows}

    def _read_pairs(self, run_id: str) -> list[tuple[str, str, datetime]]:
        columns = ["evaluation_id", "reference_id", "listed_at"]
        try:
            return self._store.read_table("changes", run_id, columns).unique().rows()
        except StoreError:
            self.warnings.append(
                f"changes/{run_id} is damaged, so regressions may recur. Delete it."
            )
            return []


def worst_regressions(changes: Iterable[Change]) -> list[Change]:
    """Keeps one regression for each result and domain, however many references show it."""
    regressions = [change for change in changes if change.is_regression]
    # A ratio that is too large for a float is None.
    regressions.sort(key=lambda change: -(change.ppl_ratio.value or math.inf))
    worst: dict[object, Change] = {}
    for change in regressions:
        worst.setdefault((_result_key(change), change.is_overall, change.domain), change)
    return list(worst.values())


def by_result(regressions: Iterable[Change]) -> list[list[Change]]:
    """Groups the regressions of each result, with the overall one before those of domains."""
    groups: dict[object, list[Change]] = {}
    for change in regressions:
        groups.setdefault(_result_key(change), []).append(change)
    return [sorted(group, key=lambda change: not change.is_overall) for group in groups.values()]


def _by_scope(rows: pl.DataFrame) -> dict[_Scope, pl.DataFrame]:
    domains = {_Scope(False, domain): own for (domain,), own in rows.group_by("domain")}
    return {_OVERALL: rows} | domains


def _bits_per_byte(estimate: float | None, nll: float, size: int) -> float:
    """Prefers the estimate, since a sample's own sums favour whichever drew easier documents."""
    return estimate or nll / math.log(2) / (size or 1)


def _result_key(change: Change) -> tuple[str, str, str]:
    return change.evaluation_id, change.model, change.corpus


def _test_key(change: Change) -> tuple[object, ...]:
    return change.evaluation_id, change.reference_id, change.is_overall, change.domain
