"""Intervals for a mean over questions, and for its change. See docs/statistics.md."""

import math
from collections.abc import Sequence

import numpy as np

from ray_eval.stats.intervals import Floats, jackknife
from ray_eval.stats.paired import p_value

Ends = Sequence[float | None]
"""An estimate, and the ends of its 95% interval."""

_Z = 1.959964
_FEW_LEVELS = 10


def mean_of(values: Floats, weights: Floats) -> Ends:
    """Values that are all 0 or 1 get Wilson's interval."""
    if _are_binary(values):
        return _wilson(float(np.average(values, weights=weights)), _effective(weights))
    return mean_within(values, weights, 0) if are_shares(values) else _mean(values, weights)


def change_of(reference: Floats, values: Floats, weights: Floats) -> tuple[Ends, float | None]:
    """Returns the mean change on the same questions, and its two-sided p-value."""
    moves = values - reference
    if _are_binary(reference) and _are_binary(values):
        return _difference_of_shares(moves, weights), _p_of_flips(moves, weights)
    value = float(np.average(moves, weights=weights))
    levels = np.union1d(reference, values)
    if len(levels) <= _FEW_LEVELS:  # One more move each way, or none would pass for certainty.
        span = np.ptp(levels) or 1
        moves = np.append(moves, [span, -span])
        weights = np.append(weights, [weights.mean()] * 2)
    estimate = jackknife(np.divide, moves * weights, weights, freedom=len(moves) - 1)
    _, low, high = mean_within(moves, weights, -1) if are_shares(levels) else estimate.ends
    return (value, low, high), p_value(estimate)


def are_shares(values: Floats) -> bool:
    return bool(np.all((values >= 0) & (values <= 1 + 1e-9)))


def mean_within(values: Floats, weights: Floats, least: float) -> Ends:
    """Keeps the interval between `least` and 1."""
    value, low, high = _mean(values, weights)
    return value, low and max(low, least), high and min(high, 1)


def _mean(values: Floats, weights: Floats) -> Ends:
    return jackknife(np.divide, values * weights, weights, freedom=len(values) - 1).ends


def _are_binary(values: Floats) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _effective(weights: Floats) -> float:
    """Returns how many questions of equal weight would tell as much."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _wilson(share: float, count: float) -> Sequence[float]:
    pull = _Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share, min(max(middle - margin, 0), share), max(min(middle + margin, 1), share)


def _difference_of_shares(moves: Floats, weights: Floats) -> Sequence[float]:
    """Returns Bonett and Price's interval, which has a width even where no answer has flipped."""
    count = _effective(weights)
    up, down = (
        (np.average(moves == m, weights=weights) * count + 1) / (count + 2) for m in (1, -1)
    )
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    value = float(np.average(moves, weights=weights))
    return value, float(max(up - down - margin, -1)), float(min(up - down + margin, 1))


def _p_of_flips(moves: Floats, weights: Floats) -> float:
    """Applies McNemar's exact two-sided test. Unequal weights must pass their own t test too."""
    from scipy.special import bdtr

    flips = int(np.count_nonzero(moves))
    fewer = min(int((moves == move).sum()) for move in (1, -1))
    exact = min(2 * float(bdtr(fewer, flips, 0.5)), 1) if flips else 1.0
    if np.ptp(weights) == 0:
        return exact
    weighted = jackknife(np.divide, moves * weights, weights, freedom=len(moves) - 1)
    return max(exact, p_value(weighted) or 0)
