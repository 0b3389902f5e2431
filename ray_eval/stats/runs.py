"""Compares training runs, allowing for their luck and for the documents. See docs/statistics.md."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ray_eval.stats.intervals import Estimate, Floats, freedom_of
from ray_eval.stats.paired import ALPHA, p_value

MOST_MORE_RUNS = 100
_MOST_TIMES_THE_DOCUMENTS = 100


class Variance(NamedTuple):
    value: float
    freedom: float

    def times(self, factor: float) -> "Variance":
        return Variance(self.value * factor, self.freedom)


class Sums(NamedTuple):
    """Has a row for each run and a column for each cluster. A run's score is the ratio of sums."""

    totals: Floats
    sizes: Floats

    @property
    def scores(self) -> Floats:
        return np.asarray(self.totals.sum(1) / self.sizes.sum(1))

    @property
    def without_each(self) -> Floats:
        """Returns the runs' mean score with each cluster left out."""
        totals, sizes = (sums.sum(1, keepdims=True) - sums for sums in self)
        return np.asarray((totals / sizes).mean(0))


class Needed(NamedTuple):
    """Says what would decide a comparison, if its estimates stayed as they are."""

    runs: int | None = None
    """How many more of each recipe."""
    documents: int | None = None
    takes_both: bool = False


def seed_variance(recipes: Iterable[Sequence[float] | Floats]) -> Variance | None:
    """Returns the variance of one run's score, pooled over the recipes that have several."""
    several = (scores for scores in recipes if len(scores) > 1)
    return pooled(Variance(float(np.var(one, ddof=1)), len(one) - 1) for one in several)


def pooled(variances: Iterable[Variance]) -> Variance | None:
    listed = list(variances)
    freedom = sum(one.freedom for one in listed)
    if not freedom:
        return None
    return Variance(sum(one.value * one.freedom for one in listed) / freedom, freedom)


def seed_noise(variance: Variance) -> float:
    """Returns how far apart two runs of one recipe are at most, 95 times in 100."""
    return _margin(variance.times(2))


@dataclass(frozen=True)
class Contrast:
    """Holds the scores of two recipes' runs, and what the documents add to their difference."""

    reference: Floats
    candidate: Floats
    of_documents: Variance
    of_other_runs: Variance | None = None
    """The seed variance to assume where each side has only one run."""

    @classmethod
    def of(cls, reference: Sums, candidate: Sums) -> Self:
        sizes = candidate.sizes[0]
        with np.errstate(all="ignore"):  # without the only cluster that has any, it is 0 / 0
            spread = float((candidate.without_each - reference.without_each).var())
            of_documents = Variance((len(sizes) - 1) * spread, freedom_of(sizes))
            return cls(reference.scores, candidate.scores, of_documents)

    @classmethod
    def mean(cls, members: Sequence[Self], sources: Sequence[object]) -> Self:
        """Averages the members of a suite, each of which has one of the `sources`."""
        errors = [math.sqrt(member.of_documents.value) for member in members]
        variances = [
            Variance(
                (sum(errors[n] for n in own) / len(members)) ** 2,
                min(members[n].of_documents.freedom for n in own),
            )
            for own in by_source(sources)
        ]
        return cls(
            np.mean([member.reference for member in members], 0),
            np.mean([member.candidate for member in members], 0),
            _added(variances),
        )

    def rescaled(self, zero: float, one: float) -> Self:
        """Maps the scores so that these two values become 0 and 1."""
        return replace(
            self,
            reference=(self.reference - zero) / (one - zero),
            candidate=(self.candidate - zero) / (one - zero),
            of_documents=self.of_documents.times((one - zero) ** -2),
        )

    def of_answers(self, questions: int) -> Self:
        """Allows for one more flipped answer each way, so that a few flips decide nothing.

        Several runs have their own spread besides, and get that only as the least variance.
        """
        variance, freedom = self.of_documents
        flips = 2 / questions**2
        are_single = len(self.reference) + len(self.candidate) == 2
        variance = variance + flips if are_single else max(variance, flips)
        return replace(self, of_documents=Variance(variance, freedom))

    @property
    def value(self) -> float:
        return float(self.candidate.mean() - self.reference.mean())

    def estimate(self) -> Estimate:
        if not math.isfinite(self.value):
            return Estimate()
        if not math.isfinite(self.of_documents.value):
            return Estimate(self.value)
        variance = self._variance()
        margin = _margin(variance)
        low, high = self.value - margin, self.value + margin
        return Estimate(self.value, math.sqrt(variance.value), low, high, variance.freedom)

    @property
    def p_value(self) -> float | None:
        return p_value(self.estimate())

    @property
    def run_share(self) -> float | None:
        """Returns how much of the variance is from the runs. The rest is from the documents."""
        variance = self._variance().value
        return max(1 - self.of_documents.value / variance, 0) if variance > 0 else None

    @property
    def seed_noise(self) -> float | None:
        """Returns the difference that the runs' luck alone stays within, 95 times in 100."""
        margin = _margin(self._variance(growth=math.inf))
        return margin if math.isfinite(margin) else None

    def needed(self, documents: int) -> Needed:
        """Returns nothing if it is decided already, or if no likely effort would decide it."""

        def is_decided(more_runs: int, growth: float) -> bool:
            return _margin(self._variance(more_runs, growth)) < abs(self.value)

        if self.p_value is None or is_decided(0, 1):
            return Needed()
        # Each search finds the first value that decides it, or else the end of its range.
        counts = range(MOST_MORE_RUNS + 1)
        sizes = range(_MOST_TIMES_THE_DOCUMENTS * documents)
        runs = bisect.bisect(counts, False, key=lambda more: is_decided(more, 1))
        added = bisect.bisect(sizes, False, key=lambda more: is_decided(0, 1 + more / documents))
        if runs in counts or added in sizes:
            return Needed(runs if runs in counts else None, added if added in sizes else None)

        fewest = min(len(self.reference), len(self.candidate))
        runs = bisect.bisect(counts, False, key=lambda more: is_decided(more, 1 + more / fewest))
        if runs not in counts:
            return Needed()
        return Needed(runs, math.ceil(documents * runs / fewest), takes_both=True)

    def _variance(self, more_runs: int = 0, growth: float = 1) -> Variance:
        """Takes the wider of Welch's interval and the pooled one.

        Welch's is too narrow where two runs happen to agree and the other recipe has more. The
        pooled one is too narrow where the recipe with fewer runs is the noisier.
        """
        of_documents = Variance(
            self.of_documents.value / growth, self.of_documents.freedom * growth
        )
        sides = self.reference, self.candidate
        of_a_run = seed_variance(sides) or self.of_other_runs
        if not of_a_run:
            return of_documents
        counts = [len(side) + more_runs for side in sides]
        share = sum(1 / count for count in counts)
        options = [[Variance(of_a_run.value * share, of_a_run.freedom + 2 * more_runs)]]
        if min(map(len, sides)) > 1:
            own = zip(sides, counts, strict=True)
            options.append([Variance(float(side.var(ddof=1)) / n, n - 1) for side, n in own])
        return max((_added([*of_runs, of_documents]) for of_runs in options), key=_margin)


def by_source(sources: Sequence[object]) -> list[list[int]]:
    """Groups a suite's members by their source. Those from one err together, and others apart."""
    groups: dict[object, list[int]] = {}
    for number, text in enumerate(sources):
        groups.setdefault(text, []).append(number)
    return list(groups.values())


def _added(variances: Sequence[Variance]) -> Variance:
    """Adds independent variances, with Satterthwaite's degrees of freedom."""
    total = sum(one.value for one in variances)
    if not total > 0:
        return Variance(total, 1)
    shares = sum((one.value / total) ** 2 / one.freedom for one in variances if one.value)
    return Variance(total, 1 / shares)


def _margin(variance: Variance) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(variance.freedom, ALPHA / 2)) * math.sqrt(variance.value)
