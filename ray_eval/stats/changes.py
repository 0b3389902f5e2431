"""Whether a result is surely worse than another, among all that a night compares."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ray_eval.stats.intervals import Floats, Spans, cluster_sums, exp, freedom_of, jackknife, named
from ray_eval.stats.paired import ALPHA, holm, p_value, paired_mean, rises_of, with_rare_changes

_SUMS = ("nll", "bytes", "reference_nll", "reference_bytes")


def change(spans: Spans, min_change: float, alpha: float = ALPHA) -> dict[str, Any]:
    """Returns the perplexity ratio, with the one-sided p-value of a rise.

    The reference's loss is taken per byte and put into these tokens, so tokenizers may differ.
    The ratio's interval misses with a chance of `alpha`, half of it at each end.
    """
    _, by = cluster_sums(spans)
    sums = list(map(by, _SUMS))
    tokens = by("tokens")
    rises = rises_of(*sums)
    rise = jackknife(
        lambda q, q_bytes, p, p_bytes, n: rises_of(q, q_bytes, p, p_bytes) / n,
        *sums,
        tokens,
        freedom=freedom_of(tokens),
    )
    rise = with_rare_changes(rise, rises, tokens, alpha)
    p = p_value(rise)
    if p is not None:
        weighted = p / 2 if (rise.value or 0) > 0 else 1 - p / 2
        # One long document leaves the weighted test no power, so the two tests share the error.
        p = min(2 * weighted, 2 * _p_of_signs(rises, tokens, min_change), 1)
    return named("ppl_ratio", [exp(end) for end in rise.ends]) | {
        "p_value": p,
        "clusters": len(tokens),
    }


def regressions(
    changes: Sequence[Mapping[str, Any]], min_change: float, alpha: float = ALPHA
) -> list[bool]:
    """Says which are both large and sure, after Holm's correction for all of them."""
    large = [_has_risen(one, min_change) for one in changes]
    large += [_has_fallen(one, min_change) for one in changes]
    sure = holm([*(one["p_value"] for one in changes), *map(_p_of_a_drop, changes)], alpha)
    flags = [is_sure and is_large for is_sure, is_large in zip(sure, large, strict=True)]
    return [flags[n] or flags[len(changes) + n] for n in range(len(changes))]


def measures_moved(change: Mapping[str, Any], min_change: float) -> list[str]:
    """Says which of a regression's `ppl_ratio` and `acc_delta` got worse, the surest first.

    The first is the one that made it a regression, since Holm's method goes by the order of p.
    """
    tests = {"ppl_ratio": change["p_value"], "acc_delta": _p_of_a_drop(change)}
    large = _has_risen(change, min_change), _has_fallen(change, min_change)
    moved = [
        (p, name)
        for (name, p), is_large in zip(tests.items(), large, strict=True)
        if is_large and p is not None and p < ALPHA
    ]
    return [name for _, name in sorted(moved)]


def _has_risen(change: Mapping[str, Any], min_change: float) -> bool:
    # A ratio too large for a float is null.
    return bool(change["ppl_ratio"] is None or change["ppl_ratio"] > 1 + min_change)


def _has_fallen(change: Mapping[str, Any], min_change: float) -> bool:
    return bool((change.get("acc_delta") or 0) < -min_change)


def _p_of_signs(rises: Floats, tokens: Floats, min_change: float) -> float:
    """Tests whether most clusters rose by more than `min_change`, whatever their lengths."""
    from scipy.special import bdtr

    excess = rises[tokens > 0] / tokens[tokens > 0] - math.log1p(min_change)
    worse = np.count_nonzero(excess > 0)
    p = float(bdtr(len(excess) - worse, len(excess), 0.5))
    if worse < len(excess):
        return p
    # Signs can say no more than "all", which for eight is too little among many comparisons.
    unweighted = p_value(paired_mean(excess, np.ones(len(excess))))
    return p if unweighted is None else min(p, unweighted / 2)


def _p_of_a_drop(change: Mapping[str, Any]) -> float | None:
    """Returns the one-sided p-value of a drop in a task's accuracy."""
    p = change.get("acc_p_value")
    if p is None:
        return None
    return float(p / 2 if change["acc_delta"] < 0 else 1 - p / 2)
