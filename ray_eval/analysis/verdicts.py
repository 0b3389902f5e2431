"""Says what a new result's regression checks came to. See docs/fleets.md."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_eval.spec.job import NO_DOMAIN
from ray_eval.stats.changes import measures_moved
from ray_eval.store.records import Change, Outcome

REGRESSED = "regressed"
FAILED = "failed"
NOT_COMPARED = "not compared"
UNDECIDED = "undecided"
NO_WORSE = "no worse"
FIRST = "first of its series"
WORST_FIRST = (REGRESSED, FAILED, NOT_COMPARED, UNDECIDED, NO_WORSE, FIRST)

REPORTED_BEFORE = "That was reported before."

ENOUGH_DOCUMENTS = 300
"""A sample of so many meets any given 1% of the documents 95 times in 100."""


class Verdict(NamedTuple):
    name: str
    reason: str | None = None


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """Of those that are equally bad, returns the first."""
    return min(verdicts, key=lambda verdict: WORST_FIRST.index(verdict.name))


def verdict_on(change: Change, min_change: float) -> Verdict:
    check = "overall" if change.is_overall else f"in {change.domain or NO_DOMAIN}"
    check += f" against {change.reference}"
    if change.is_regression:
        return Verdict(REGRESSED, f"It is worse {check}.")
    high = change.ppl_ratio.high
    if high is None:
        return Verdict(UNDECIDED, f"There is too little text for an interval {check}.")
    if high >= 1 + min_change:
        return Verdict(UNDECIDED, f"Perplexity may have risen by {high - 1:.1%} {check}.")
    low = change.acc_delta.low
    if low is not None and low <= -min_change:
        fell = f"Accuracy may have fallen by {-100 * low:.1f} points"
        if change.suite:
            fell = f"The score may have fallen by {-low:.3f}"
        return Verdict(UNDECIDED, f"{fell} {check}.")
    if is_thin(change.clusters, change.share_scored):
        return Verdict(UNDECIDED, f"The sample has only {change.clusters:,} documents {check}.")
    return Verdict(NO_WORSE)


def as_repeated(verdict: Verdict) -> Verdict:
    if verdict.name != REGRESSED:
        return verdict
    return Verdict(REGRESSED, f"{verdict.reason} {REPORTED_BEFORE}")


def is_new_regression(outcome: Outcome) -> bool:
    return outcome.verdict == REGRESSED and REPORTED_BEFORE not in (outcome.reason or "")


def what_moved(regression: Change) -> list[str]:
    """Returns `ppl_ratio`, `acc_delta` or both: the measures in which it got worse."""
    return measures_moved(regression.to_row(), regression.min_change or 0) or ["ppl_ratio"]


def is_thin(documents: int, share: float) -> bool:
    """Says whether a sample could well have missed all the documents that were harmed."""
    return documents < ENOUGH_DOCUMENTS * (1 - share)


def is_decided(change: Change, min_change: float) -> bool:
    """Says whether its bounds lie on one side of `min_change`, so that a sample may stop."""
    if not change.is_regression:
        return verdict_on(change, min_change).name == NO_WORSE
    has_risen = (change.ppl_ratio.low or 0) > 1 + min_change or change.ppl_ratio.value is None
    return has_risen or (change.acc_delta.high or 0) < -min_change
