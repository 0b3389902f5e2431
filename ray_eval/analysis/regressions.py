"""Compares each new result with those before it. See docs/fleets.md."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl

from ray_eval.analysis.earlier import EarlierResults, why_outdated_apart
from ray_eval.analysis.pairing import (
    answers_side_by_side,
    as_judged,
    broken_parts,
    paired_spans,
    why_partly_compared,
)
from ray_eval.analysis.references import MOST, OVERALL, References, Scope, by_scope
from ray_eval.analysis.reviews import Review
from ray_eval.analysis.scores import Score, complete_scores
from ray_eval.analysis.suite_changes import best_so_far, review_suite
from ray_eval.analysis.verdicts import (
    FIRST,
    NO_WORSE,
    NOT_COMPARED,
    UNDECIDED,
    Verdict,
    as_repeated,
    verdict_on,
    worst,
)
from ray_eval.core.errors import InputError
from ray_eval.measures.turn_parts import is_part
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.stats import changes as stats
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.paired import ALPHA
from ray_eval.store.files import StoreError
from ray_eval.store.identity import selection_of, source_of
from ray_eval.store.records import Change, Result
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite


class ChangeFinder:
    """Counts a pair as new until its changes are stored, so an interrupted run loses none."""

    def __init__(self, store: Store, index: pl.DataFrame, run_ids: list[str] | None = None) -> None:
        """It reads the changes of these runs, or else of all."""
        self.warnings: list[str] = []
        self._store = store
        self._index = index
        self._references = References(store)
        # By the ids of a result and its reference: when the result that was compared was listed.
        self._compared: dict[str, dict[str, datetime]] = {}
        self._runs_of: dict[str, set[str]] = defaultdict(set)
        self._runs_of_suite: dict[tuple[str, str], set[str]] = defaultdict(set)  # and of a model
        self._changes_in = functools.lru_cache(8)(functools.partial(store.read_table, "changes"))
        run_ids = sorted(store.keys("changes") if run_ids is None else run_ids)
        for run_id, pairs in zip(run_ids, store.each(self._read_pairs, run_ids), strict=True):
            for result_id, reference_id, listed_at, model, suite in pairs:
                self._compared.setdefault(result_id, {})[reference_id] = listed_at
                self._runs_of[result_id].add(run_id)
                if suite:
                    self._runs_of_suite[suite, model].add(run_id)
        self._reference_ids = {key for references in self._compared.values() for key in references}

    def review(
        self,
        results: Sequence[Result],
        baselines: Sequence[str | None],
        min_change: float,
        alpha: float = ALPHA,
        suites: Sequence[ResolvedSuite] = (),
    ) -> list[Review]:
        """Checks each result, which may have a baseline. `alpha` is the chance of a false alarm."""
        earlier = EarlierResults(self._index, results, filter(None, baselines))
        reviews = [Review(result, min_change) for result in results]
        late = filter(self._is_new, results)
        following = dict.fromkeys(filter(None, map(earlier.after, late)))
        reviews += [Review(result, min_change, is_in_job=False) for result in following]
        for review, baseline in itertools.zip_longest(reviews, baselines):
            try:
                self._check(review, baseline, earlier, alpha)
                if review.changes:
                    review.drop_repeats(self._reported(review.result, earlier))
            except StoreError as error:
                self._give_up(review, f"{review.result.model} was not compared: {error}")
        reviews += self._review_suites(reviews, suites, earlier)
        # The step before is often the best so far too, and that is one statistical test.
        tests = {_test_key(one): one.to_row() for review in reviews for one in review.changes}
        are_regressions = stats.regressions(list(tests.values()), min_change, alpha)
        flags = dict(zip(tests, are_regressions, strict=True))
        for review in reviews:
            review.changes = [
                replace(change, is_regression=flags[_test_key(change)], min_change=min_change)
                for change in review.changes
            ]
        return reviews

    def verdict(self, review: Review, was_scored: bool, is_retry: bool = False) -> Verdict | None:
        """Returns None for a reused result of which there is nothing new to say.

        `is_retry` says that its stored regressions count as this run's.
        """
        result = review.result
        changes = review.changes
        if not review.is_in_job:
            return None
        if not (was_scored or changes):
            # The run that scored it may have died before it could say so.
            is_unpaired = any(remark.name == NOT_COMPARED for remark in review.remarks)
            if not (is_unpaired and self._is_new(result)):
                return None
        verdicts = [verdict_on(change, review.min_change) for change in changes]
        if not changes:  # it was scored again
            stored = self._stored_changes(result)
            verdicts = [verdict_on(change, review.min_change) for change in stored]
            verdicts = verdicts if is_retry else list(map(as_repeated, verdicts))
        return worst([*verdicts, *review.remarks, Verdict(FIRST)])

    def save(self, changes: Sequence[Change], run_id: str) -> None:
        if changes:
            self._store.write_table("changes", run_id, [Change.to_frame(changes)])

    def references_after(
        self, results: list[Result], baseline: str | None, suites: Sequence[ResolvedSuite]
    ) -> list[Result] | None:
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
                for scope in self._references.scopes(result):
                    references += self._references.best_of_each_text(series, scope)
            except StoreError:
                return None
            references += [result, pinned] if pinned else [result]
        for score in complete_scores(results, suites):
            ids = [one.evaluation_id for one in best_so_far(score, earlier).results]
            references += Result.from_frame(self._index.filter(pl.col("evaluation_id").is_in(ids)))
        return references

    def _review_suites(
        self, reviews: list[Review], suites: Sequence[ResolvedSuite], earlier: EarlierResults
    ) -> Iterator[Review]:
        if not suites:
            return
        review_of = {review.result: review for review in reviews}
        for score in complete_scores(list(review_of), suites):
            members = [review_of[result] for result in score.results]
            review = review_suite(score, members, earlier, self._store)
            if review.changes:
                review.drop_repeats(self._reported_of_suite(score, earlier))
            is_first = all(not earlier.before(result) for result in score.results)
            # Members that were checked before they had this suite give it no verdict.
            if review.changes or review.remarks or is_first or not self._is_new(review.result):
                yield review

    def _reported_of_suite(self, score: Score, earlier: EarlierResults) -> list[Change]:
        names = {"suite": score.name, "model": score.first.model}
        run_ids = sorted(self._runs_of_suite.get((score.name, score.first.model), ()))
        is_news = pl.col("listed_at") > earlier.renewed_at(score.first)
        tables = (
            self._changes_in(one).filter("is_regression", is_news, **names) for one in run_ids
        )
        return [change for rows in tables for change in Change.from_frame(rows)]

    def _check(
        self, review: Review, baseline: str | None, earlier: EarlierResults, alpha: float
    ) -> None:
        result = review.result
        compared = self._compared.get(result.evaluation_id, {})
        if earlier.replaced_by(result):  # a name that goes back to earlier weights is news again
            renewed_at = earlier.renewed_at(result)
            compared = {key: time for key, time in compared.items() if time > renewed_at}

        def is_done(other: Result) -> bool:
            versions = [other, *earlier.on_other_text(other)] if compared else []
            is_itself = other.evaluation_id == result.evaluation_id
            return is_itself or any(one.evaluation_id in compared for one in versions)

        before = self._before(result, earlier)
        if not (compared and before and is_done(before[-1])):  # this reads tables, so only if due
            elsewhere = self._references.sharing_any(earlier.only_on_other_corpora(result), result)
            before = self._before(result, earlier, elsewhere)
            self._explain_gap(review, before, earlier)
        if before and before[-1].evaluation_id == result.evaluation_id:
            review.remarks.append(Verdict(NO_WORSE, f"It is the same as {before[-1].model}."))
        if compared and before and is_done(before[-1]):
            before = []  # only a step that arrives late is compared with an old result

        # A new baseline would otherwise raise an alarm for each step of the past.
        is_unseen = not compared and result.evaluation_id not in self._reference_ids
        baselines = []
        if baseline and (
            earlier.is_newest(result) or (is_unseen and not self._is_known(result, earlier))
        ):
            baselines = self._baseline(baseline, review, earlier)
        if not all(map(is_done, [*before, *baselines])):
            before = self._references.sharing_most(before, result)
            self._add_changes(review, before, baselines, is_done, alpha)

    def _add_changes(
        self,
        review: Review,
        before: list[Result],
        baselines: list[Result],
        is_done: Callable[[Result], bool],
        alpha: float,
    ) -> None:
        """Measures it against the previous, the best and the baseline, overall and by domain."""
        result = review.result
        measured: dict[str, dict[Scope, Change]] = {}
        for scope in self._references.scopes(result):
            references = [
                *(("previous", other) for other in before[-1:]),
                *(("best", other) for other in self._references.best(before, scope, result)),
                *(("baseline", other) for other in baselines),
            ]
            for against, reference in references:
                key = reference.evaluation_id
                if is_done(reference):
                    continue
                if key not in measured:
                    measured[key] = self._measure(reference, review, alpha)
                if scope in measured[key]:
                    change = replace(measured[key][scope], against=against)
                    review.changes.append(replace(change, reference=reference.model))
                elif measured[key] and against == "previous" and not is_part(scope.domain):
                    domain = scope.domain or NO_DOMAIN
                    reason = f"It shares no document in {domain} with {reference.model}."
                    review.remarks.append(Verdict(UNDECIDED, reason))

    def _reported(self, result: Result, earlier: EarlierResults) -> list[Change]:
        """Returns the regressions of its weights on much the same text."""
        # Under another name, the same weights are a new step.
        found = [one for one in self._stored_regressions(result) if one.model == result.model]
        text = source_of(result), selection_of(result)
        versions = earlier.on_other_text(result) + earlier.samples_of(result)
        for other in versions + earlier.twins_of(result):
            regressions = self._stored_regressions(other)
            is_version = (source_of(other), selection_of(other)) == text  # a trial is not one
            if regressions and (is_version or self._references.share(other, result) >= MOST):
                found += regressions
        if not found:
            return []
        renewed_at = earlier.renewed_at(result)
        return [one for one in found if one.listed_at > renewed_at]

    def _is_known(self, result: Result, earlier: EarlierResults) -> bool:
        """Says whether its weights have been compared on much the same text."""
        return any(
            not self._is_new(other) and self._references.share(other, result) >= MOST
            for other in earlier.on_other_text(result)
        )

    def _is_new(self, result: Result) -> bool:
        key = result.evaluation_id
        return key not in self._compared and key not in self._reference_ids

    def _before(
        self, result: Result, earlier: EarlierResults, more: Sequence[Result] = ()
    ) -> list[Result]:
        return [one for one in earlier.before(result, more) if not self._came_after(one, result)]

    def _came_after(self, other: Result, result: Result) -> bool:
        """Keeps the order that models without steps once had, when the later one is absent."""
        if result.step is not None or other.model == result.model:
            return False
        return result.evaluation_id in self._compared.get(other.evaluation_id, {})

    def _explain_gap(self, review: Review, before: list[Result], earlier: EarlierResults) -> None:
        """Says why the step just before it is not among `before`, if it is not."""
        if before:
            reason = earlier.why_passed_over(before[-1], review.result)
        else:
            reason = earlier.why_none_before(review.result)
        if reason:
            review.remarks.append(Verdict(NOT_COMPARED, reason))

    def _baseline(self, name: str, review: Review, earlier: EarlierResults) -> list[Result]:
        result = review.result
        baseline = earlier.baseline(name, result)
        if baseline is None:
            self._give_up(
                review,
                f"The baseline {name} has no result on {result.corpus} under "
                f"{result.protocol_label}, so nothing was compared with it there. Score it with "
                "these settings.",
            )
            return []
        outdated = why_outdated_apart(baseline, result)
        if outdated:
            self._give_up(review, outdated)
            return []
        return [baseline]

    def _give_up(self, review: Review, reason: str) -> None:
        self.warnings.append(reason)
        review.remarks.append(Verdict(NOT_COMPARED, reason))

    def _measure(self, reference: Result, review: Review, alpha: float) -> dict[Scope, Change]:
        result = review.result
        try:
            spans, documents, _, share = paired_spans(reference, result, self._store)
        except InputError as error:
            self._give_up(review, str(error))
            return {}
        left_out = why_partly_compared(spans, reference, result)
        if left_out:
            review.remarks.append(Verdict(NOT_COMPARED, left_out))
        overlap = self._references.share(reference, result)
        if overlap < MOST:
            reason = f"{reference.model} was scored on only {overlap:.0%} of this text."
            review.remarks.append(Verdict(UNDECIDED, reason))

        figures = {
            scope: stats.change(rows, review.min_change, alpha)
            | {"share_scored": share if scope == OVERALL else _share_sampled(rows)}
            for scope, rows in by_scope(as_judged(spans, reference, result)).items()
        }
        for part, own in broken_parts(spans, reference, result, alpha).items():
            figures[Scope(False, part)] = own | {"share_scored": share}
        if result.is_task:
            ids = reference.evaluation_id, result.evaluation_id
            for scope, rows in by_scope(answers_side_by_side(*ids, documents, self._store)).items():
                figures[scope] |= paired_answers(rows)
        shared = result.to_row() | {
            "against": "previous",
            "reference": reference.model,
            "reference_id": reference.evaluation_id,
        }
        return {
            scope: Change.from_row(shared | scope._asdict() | own) for scope, own in figures.items()
        }

    def _stored_changes(self, result: Result) -> list[Change]:
        key = result.evaluation_id
        tables = map(self._changes_in, sorted(self._runs_of.get(key, ())))
        return [one for rows in tables for one in Change.from_frame(rows.filter(evaluation_id=key))]

    def _stored_regressions(self, result: Result) -> list[Change]:
        return [one for one in self._stored_changes(result) if one.is_regression]

    def _read_pairs(self, run_id: str) -> list[tuple[str, str, datetime, str, str | None]]:
        columns = ["evaluation_id", "reference_id", "listed_at", "model", "suite"]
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


def _share_sampled(spans: pl.DataFrame) -> float:
    return float(spans["tokens"].sum()) / (float(spans["tokens"].dot(spans["weight"]) or 0) or 1)


def _result_key(change: Change) -> tuple[str, str, str]:
    return change.evaluation_id, change.model, change.corpus


def _test_key(change: Change) -> tuple[object, ...]:
    return change.evaluation_id, change.reference_id, change.is_overall, change.domain
