"""A model's score on a corpus or on a suite, so that both are ranked and compared alike."""

import functools
import json
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from ray_eval.core.fingerprints import digest
from ray_eval.stats.runs import by_source
from ray_eval.store.columns import Interval
from ray_eval.store.identity import (
    STRIDE_COLUMNS,
    default_strides,
    scorer_of,
    selection_of,
    source_of,
)
from ray_eval.store.records import UNKNOWN, Answers, Emitted, Metric, Result, SuiteResult
from ray_eval.store.suites import ResolvedSuite


@dataclass(frozen=True, eq=False)
class Score:
    """Is bits per byte, a task's accuracy, or the mean over a suite's members."""

    results: tuple[Result, ...]
    """One set of weights' result on the corpus, or on each member that it has."""
    suite: ResolvedSuite | None = None

    @property
    def first(self) -> Result:
        """Returns a result that has the model's names and labels."""
        return self.results[0]

    @property
    def id(self) -> str:
        if not self.suite:
            return self.first.evaluation_id
        ids = sorted(zip((one.evaluation_id for one in self.results), self.measures, strict=True))
        return digest([self.suite.name, ids, *self.suite.members[0].averaged])[:16]

    @property
    def name(self) -> str:
        return self.suite.name if self.suite else self.first.corpus

    @property
    def measures(self) -> list[str]:
        """Names the column that each result is scored by."""
        if not self.suite:
            return ["acc" if self.first.is_task else "bpb"]
        by_corpus = {member.corpus: member.measure for member in self.suite.members}
        return [by_corpus[result.corpus] for result in self.results]

    @property
    def missing(self) -> list[str]:
        """Names the members on which it has no result, or one without the measure."""
        parts = zip(self.results, self.parts, strict=True)
        present = {result.corpus for result, part in parts if part.value is not None}
        members = self.suite.members if self.suite else ()
        return [member.corpus for member in members if member.corpus not in present]

    @property
    def sources(self) -> list[Hashable]:
        """Tells which results are on the same documents, as a task with and without shots is."""
        options = [json.loads(result.corpus_options or "{}") for result in self.results]
        return [
            (result.corpus_source, own.get("config"), own.get("split"))
            for result, own in zip(self.results, options, strict=True)
        ]

    @functools.cached_property
    def parts(self) -> list[Interval]:
        """Returns each result's bits per byte or accuracy."""
        return [
            getattr(result.answers if result.is_task else result, measure)
            for result, measure in zip(self.results, self.measures, strict=True)
        ]

    @functools.cached_property
    def interval(self) -> Interval:
        if not self.suite:
            return self.parts[0]
        if self.missing:
            return UNKNOWN
        floors = map(self.floor_of, self.results)
        return _mean(list(map(_above, self.parts, floors)), self.sources)

    @property
    def metrics(self) -> tuple[Metric, ...] | None:
        """Returns the aggregates of a group of lm-eval, each over the members that have it."""
        if not (self.suite and self.suite.members[0].averaged) or self.missing:
            return None
        means = []
        for name in self.suite.members[0].averaged:
            having = [
                (one, source)
                for result, source in zip(self.results, self.sources, strict=True)
                for one in result.metrics or ()
                if one.metric == name
            ]
            if having:
                own, sources = zip(*having, strict=True)
                value, low, high = _mean([one.interval for one in own], sources)
                is_known = all(one.value is not None for one in own)
                value = value if is_known else None
                means.append(replace(own[0], value=value, low=low, high=high, is_by_size=False))
        return tuple(means)

    def floor_of(self, result: Result) -> float:
        """Returns the accuracy on one member that counts as a score of 0."""
        is_above_chance = not self.suite or self.suite.is_above_chance
        return (result.answers.chance or 0) if is_above_chance else 0

    @property
    def value(self) -> float:
        """Is NaN if there is no score."""
        return math.nan if self.interval.value is None else self.interval.value

    @property
    def worseness(self) -> float:
        return -self.value if self.first.is_task else self.value

    def as_result(self) -> SuiteResult:
        """Returns a suite's score in the form that trackers and regression checks take."""
        results = self.results
        texts = sorted(zip((one.corpus_fingerprint for one in results), self.measures, strict=True))
        is_sample = any(one.sample_of for one in results)
        own = {
            "evaluation_id": self.id,
            "corpus": self.name,
            "corpus_fingerprint": digest(texts),
            "listed_at": max(one.listed_at for one in results),
            "share_scored": min(one.share_scored for one in results),
            "sample_of": self.id if is_sample else None,
        }
        result = SuiteResult.from_row(self.first.to_row() | own)
        return replace(
            result,
            score=self.interval,
            ppl=UNKNOWN,
            bpb=UNKNOWN,
            answers=Answers(),
            emitted=Emitted(),
            metrics=self.metrics,
        )


def suite_scores(results: Iterable[Result], suite: ResolvedSuite) -> list[Score]:
    """Gathers each model's results on the members. Takes the current ones, oldest first."""
    members = suite.texts
    by_model: dict[Hashable, list[Result]] = {}
    for result in results:
        if (result.corpus, result.corpus_fingerprint) in members and not result.withdrawn:
            _, dtype, options = scorer_of(result)
            windows = None if result.is_task else result.windowing
            key = result.model, result.revision, dtype, options, windows
            by_model.setdefault(key, []).append(result)

    def score_of(own: Iterable[Result]) -> Score:
        last = {result.corpus: result for result in own}
        return Score(tuple(last[one.corpus] for one in suite.members if one.corpus in last), suite)

    scores = []
    for own in by_model.values():
        engines = dict.fromkeys(result.engine for result in own)
        by_engine = [score_of(one for one in own if one.engine == engine) for engine in engines]
        # `auto` may choose another engine for each corpus.
        scores += [score for score in by_engine if not score.missing] or [score_of(own)]
    return scores


def complete_scores(results: Sequence[Result], suites: Iterable[ResolvedSuite]) -> list[Score]:
    """Returns the score of each model that has all of a suite's members among the results."""
    scores = (score for suite in suites for score in suite_scores(results, suite))
    return [score for score in scores if not score.missing]


def with_suites(results: Sequence[Result], suites: Iterable[ResolvedSuite]) -> list[Result]:
    return [*results, *(score.as_result() for score in complete_scores(results, suites))]


def are_comparable(a: Score, b: Score) -> bool:
    """Says whether they are on versions of one text, with settings that score it alike."""
    return _are_of_one_text(a, b) and not _windows_of(a).isdisjoint(_windows_of(b))


def comparable_groups(scores: Iterable[Score]) -> list[list[Score]]:
    """Groups those that have a value, as leaderboards are. So a score may be in two groups."""
    by_text: list[list[Score]] = []
    for score in scores:
        if score.interval.value is None:
            continue
        alike = next((own for own in by_text if _are_of_one_text(own[0], score)), None)
        if alike:
            alike.append(score)
        else:
            by_text.append([score])

    groups: list[list[Score]] = []
    for own in by_text:
        by_windows: dict[object, list[Score]] = {}
        for score in own:
            for windows in sorted(_windows_of(score), key=repr):
                by_windows.setdefault(windows, []).append(score)
        distinct = {frozenset(group): group for group in by_windows.values()}
        groups += [group for key, group in distinct.items() if not any(key < k for k in distinct)]
    return groups


def _are_of_one_text(a: Score, b: Score) -> bool:
    def are_versions(one: Result, other: Result) -> bool:
        if one.corpus_fingerprint == other.corpus_fingerprint:
            return True
        is_one_file = one.corpus == other.corpus and source_of(one) == source_of(other)
        return is_one_file and selection_of(one) == selection_of(other)

    return a.suite == b.suite and all(map(are_versions, a.results, b.results))


def _windows_of(score: Score) -> set[object]:
    """Returns keys for how its text was cut. Two scores that share one cut it alike."""

    def keys(result: Result) -> set[object]:
        strides = default_strides(*(getattr(result, name) for name in STRIDE_COLUMNS))
        windows: set[object] = {(result.context, result.stride)}
        windows |= {("its own context", stride) for stride in strides}
        if result.full_context_share == 0:
            windows.add("one window a document")
        return windows

    results = score.results
    # Where tokens are left out, unlike tokenizers leave out different text.
    is_partial = any(result.tokens_left_out > result.documents for result in results)
    tokenizer = score.first.tokenizer_fingerprint if is_partial else None
    # A suite's tasks may have been scored at several contexts.
    shared = set.intersection(*map(keys, results)) or {tuple(one.context for one in results)}
    return {(score.first.protocol, score.first.max_windows, tokenizer, one) for one in shared}


def _above(part: Interval, floor: float) -> Interval:
    return Interval(*(None if end is None else (end - floor) / (1 - floor) for end in part))


def _mean(parts: Sequence[Interval], sources: Sequence[Hashable]) -> Interval:
    """Adds the distances to each end in quadrature, so that a lopsided interval stays so."""
    values = [part.value or 0 for part in parts]
    mean = statistics.fmean(values)

    def margin(ends: list[float | None]) -> float:
        distances = [abs((end or 0) - value) for end, value in zip(ends, values, strict=True)]
        of_sources = [sum(distances[n] for n in own) for own in by_source(sources)]
        return math.hypot(*of_sources) / len(parts)

    if any(None in part for part in parts):
        return Interval(mean)
    below = margin([part.low for part in parts])
    return Interval(mean, mean - below, mean + margin([part.high for part in parts]))
