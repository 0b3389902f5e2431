"""A candidate against a reference, paired cluster by cluster. See docs/statistics.md."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import (
    Estimate,
    Floats,
    cluster_sums,
    exp,
    freedom_of,
    jackknife,
    named,
    ratio_of_sums,
)

ALPHA = 0.05
_ODD = 8  # times the median residual, which is over five standard deviations
_NONE_SEEN = -math.log(0.025)  # the upper end of a Poisson count of 0

Ends = Sequence[float | None]


def paired_measures(spans: pl.DataFrame) -> dict[str, Any]:
    """Compares two models from their sums by span.

    Without the column `tokens`, which says that both share them, it gives only bits per byte. The
    columns of a gate, from `kld` on, may be absent too.
    """
    unit, by = cluster_sums(spans)
    sums = by("nll"), by("bytes"), by("reference_nll"), by("reference_bytes")
    bpb = jackknife(
        lambda q, q_bytes, p, p_bytes: (q / q_bytes - p / p_bytes) / math.log(2),
        *sums,
        freedom=freedom_of(sums[1]),
    )
    bpb = with_rare_changes(bpb, rises_of(*sums) / math.log(2), sums[1])
    found = {
        "documents": spans["document"].n_unique(),
        "bytes": spans["bytes"].sum(),
        "cluster_unit": unit,
        "clusters": len(sums[0]),
        "bpb": paired_mean(sums[0] / math.log(2), sums[1]).value,
        "reference_bpb": paired_mean(sums[2] / math.log(2), sums[3]).value,
        "p_value": p_value(bpb),
    } | named("bpb_delta", bpb.ends)
    if "tokens" not in spans:
        return found

    tokens = by("tokens")
    nll = by("nll")
    reference_nll = by("reference_nll")
    rises = nll - reference_nll
    rise = with_rare_changes(paired_mean(rises, tokens), rises, tokens)
    level = ratio_of_sums(reference_nll, tokens)
    found |= {
        "tokens": spans["tokens"].sum(),
        "ppl": exp(paired_mean(nll, tokens).value),
        "reference_ppl": exp(level.value),
        **named("ppl_ratio", [exp(end) for end in rise.ends]),
        **named("ppl_delta", _change_in_perplexity(rise, level)),
    }
    if bpb.error is None:  # turns that are only tool calls have tokens, and no bytes
        found["p_value"] = p_value(rise)
    if "kld" not in spans:
        return found

    flips, low, high = _rate(positive_harm(by("flips"), tokens), tokens)
    squares = _rate(_positive(paired_mean(by("dp_squared"), tokens)), tokens, 0)
    found |= {
        **named("kld", positive_harm(by("kld"), tokens)),
        **named("top1_agreement", [None if end is None else 1 - end for end in (flips, high, low)]),
        **named("rms_dp", [end and math.sqrt(end) for end in squares]),
    }
    if "confident" not in spans:
        return found

    confident = by("confident")
    confident_flips = _positive(paired_mean(by("confident_flips"), confident))
    return found | {
        "confident_tokens": spans["confident"].sum(),
        **named("confident_flip_rate", _rate(confident_flips, confident)),
    }


def by_domain(spans: pl.DataFrame) -> list[dict[str, Any]]:
    groups = spans.group_by("domain", maintain_order=True)
    domains = [{"domain": domain} | paired_measures(rows) for (domain,), rows in groups]
    flags = holm([domain["p_value"] for domain in domains])
    return [domain | {"is_flagged": flag} for domain, flag in zip(domains, flags, strict=True)]


def paired_mean(sums: Floats, sizes: Floats) -> Estimate:
    return jackknife(np.divide, sums, sizes, freedom=freedom_of(sizes))


def rises_of(nll: Floats, size: Floats, reference_nll: Floats, reference_size: Floats) -> Floats:
    """Returns how far the loss rose, over the reference's loss on as many bytes."""
    scale = np.divide(size, reference_size, out=np.ones_like(size), where=reference_size > 0)
    return np.asarray(nll - reference_nll * scale)


def with_rare_changes(
    mean: Estimate, sums: Floats, sizes: Floats, alpha: float = ALPHA
) -> Estimate:
    """Widens a mean's interval for outliers, of which a corpus may hold too few or too short ones.

    Each end allows for one more cluster like the oddest on its side, at a typical length, as Fay
    and Feuer's interval does for rare events. Without outliers it is the usual t interval.
    """
    from scipy.special import stdtrit

    if mean.value is None or mean.error is None:
        return mean
    has_text = sizes > 0
    excess = beyond_noise((sums - mean.value * sizes)[has_text], sizes[has_text])
    typical_share = float(np.square(sizes / sizes.sum()).sum())
    t = -float(stdtrit(mean.freedom, alpha / 2))
    t_95 = -float(stdtrit(mean.freedom, ALPHA / 2))
    shifts = [typical_share * float(side.max(initial=0)) for side in (-excess, excess)]
    below, above = (math.hypot(mean.error, shift) + shift / t_95 for shift in shifts)
    # A test against 0 takes the error on the side of 0, and so agrees with the interval.
    error = below if mean.value > 0 else above
    return mean._replace(error=error, low=mean.value - t * below, high=mean.value + t * above)


def beyond_noise(residuals: Floats, sizes: Floats | Ints) -> Floats:
    """Returns the part of each residual, per token, that is far beyond the others' scatter."""
    noise = _ODD * np.median(np.abs(residuals) / np.sqrt(sizes)) * np.sqrt(sizes)
    return np.asarray((residuals - np.clip(residuals, -noise, noise)) / sizes)


def p_value(estimate: Estimate) -> float | None:
    """Tests it against a true value of 0, on both sides."""
    from scipy.special import stdtr

    if estimate.value is None or estimate.error is None:
        return None
    if not estimate.error:
        return float(not estimate.value)
    return float(2 * stdtr(estimate.freedom, -abs(estimate.value) / estimate.error))


def holm(p_values: Sequence[float | None], alpha: float = ALPHA) -> list[bool]:
    """Says which are significant, with a chance of at most `alpha` that any is so by luck."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    flags = [False] * len(p_values)
    for rank, (p, index) in enumerate(tested):
        if p > alpha / (len(tested) - rank):
            break
        flags[index] = True
    return flags


def _change_in_perplexity(rise: Estimate, level: Estimate) -> Ends:
    """Returns reference × (ratio − 1) at the ends of both, so it agrees with the ratio's."""

    def change(log_ratio: float | None, *levels: float | None) -> Floats:
        with np.errstate(all="ignore"):
            changes: Floats = np.expm1(np.array(log_ratio, float)) * np.exp(np.array(levels, float))
        return changes

    value = change(rise.value, level.value).item()
    low = change(rise.low, level.low, level.high).min()
    high = change(rise.high, level.low, level.high).max()
    return [float(end) if math.isfinite(end) else None for end in (value, low, high)]


def positive_harm(sums: Floats, tokens: Floats) -> Ends:
    """Estimates a positive mean that a gate limits, whose upper end must allow for rare damage."""
    mean = paired_mean(sums, tokens)
    value, low, high = _positive(mean)
    rare = with_rare_changes(mean, sums, tokens).high
    return value, low, high if high is None or rare is None else max(high, rare)


def _positive(mean: Estimate) -> Ends:
    """The interval is taken on a log scale, since a mean of skewed values errs on the low side."""
    if not mean.value or mean.high is None:
        return mean.ends
    factor = math.exp(min((mean.high - mean.value) / mean.value, 100))
    return mean.value, mean.value / factor, mean.value * factor


def _rate(mean: Ends, totals: Floats, if_none: float = _NONE_SEEN) -> Ends:
    """Bounds a mean of values from 0 to 1. What was never seen may yet happen, at either end."""
    value, low, high = mean
    if low is None or high is None:
        return value, None, None
    unseen = min(if_none / totals.sum(), 1)
    return value, min(low, 1 - unseen), min(high or unseen, 1)
