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
)

ALPHA = 0.05
_ODD = 8  # times the median residual, which is over five standard deviations
_NONE_SEEN = -math.log(0.025)  # the upper end of a Poisson count of 0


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
    difference = jackknife(
        lambda q, p, n: np.exp(q / n) - np.exp(p / n),
        nll,
        reference_nll,
        tokens,
        freedom=freedom_of(tokens),
    )
    found |= {
        "tokens": spans["tokens"].sum(),
        "ppl": exp(paired_mean(nll, tokens).value),
        "reference_ppl": exp(paired_mean(reference_nll, tokens).value),
        **named("ppl_ratio", [exp(end) for end in paired_mean(nll - reference_nll, tokens).ends]),
        **named("ppl_delta", difference.ends),
    }
    if "kld" not in spans:
        return found

    flips, low, high = _rate(by("flips"), tokens)
    return found | {
        **named("kld", _positive(paired_mean(by("kld"), tokens))),
        **named("top1_agreement", [None if end is None else 1 - end for end in (flips, high, low)]),
        **named("rms_dp", [e and math.sqrt(e) for e in _rate(by("dp_squared"), tokens, 0)]),
        "confident_tokens": spans["confident"].sum(),
        **named("confident_flip_rate", _rate(by("confident_flips"), by("confident"))),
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


def _positive(mean: Estimate) -> Sequence[float | None]:
    """The interval is taken on a log scale, since a mean of skewed values errs on the low side."""
    if not mean.value or mean.high is None:
        return mean.ends
    factor = math.exp(min((mean.high - mean.value) / mean.value, 100))
    return mean.value, mean.value / factor, mean.value * factor


def _rate(counts: Floats, totals: Floats, if_none: float = _NONE_SEEN) -> Sequence[float | None]:
    """Estimates a mean of values from 0 to 1. What was never seen may yet happen, at either end."""
    value, low, high = _positive(paired_mean(counts, totals))
    if low is None or high is None:
        return value, None, None
    unseen = min(if_none / totals.sum(), 1)
    return value, min(low, 1 - unseen), min(high or unseen, 1)
