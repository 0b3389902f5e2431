"""Whether a result is surely worse than another, among all that a night compares."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_eval.stats.intervals import Spans, cluster_sums, exp, jackknife, named
from ray_eval.stats.paired import freedom_of, holm, p_value

_SUMS = ("nll", "bytes", "reference_nll", "reference_bytes", "tokens")


def change(spans: Spans) -> dict[str, Any]:
    """Returns the perplexity ratio, with the one-sided p-value of a rise.

    The reference's loss is taken per byte and put into these tokens, so tokenizers may differ.
    """
    sums = list(map(cluster_sums(spans)[1], _SUMS))
    rise = jackknife(
        lambda q, q_bytes, p, p_bytes, tokens: (q - p * (q_bytes / p_bytes)) / tokens,
        *sums,
        freedom=freedom_of(sums[-1]),
    )
    p = p_value(rise)
    if p is not None:
        p = p / 2 if (rise.value or 0) > 0 else 1 - p / 2
    return named("ppl_ratio", [exp(end) for end in rise.ends]) | {
        "p_value": p,
        "clusters": len(sums[0]),
    }


def regressions(changes: Sequence[Mapping[str, Any]], min_change: float) -> list[bool]:
    """Says which are both large and sure, after Holm's correction for all of them."""
    # A ratio too large for a float is null.
    large = [one["ppl_ratio"] is None or one["ppl_ratio"] > 1 + min_change for one in changes]
    large += [(one.get("acc_delta") or 0) < -min_change for one in changes]
    sure = holm([*(one["p_value"] for one in changes), *map(_p_of_a_drop, changes)])
    flags = [is_sure and is_large for is_sure, is_large in zip(sure, large, strict=True)]
    return [flags[n] or flags[len(changes) + n] for n in range(len(changes))]


def _p_of_a_drop(change: Mapping[str, Any]) -> float | None:
    """Returns the one-sided p-value of a drop in a task's accuracy."""
    p = change.get("acc_p_value")
    if p is None:
        return None
    return float(p / 2 if change["acc_delta"] < 0 else 1 - p / 2)
