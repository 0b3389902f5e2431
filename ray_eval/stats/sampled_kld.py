"""Estimates KL(server ‖ reference) from tokens that the server drew. See docs/statistics.md."""

import math

import numpy as np

from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import Floats
from ray_eval.stats.paired import Ends, p_value, paired_mean, positive_harm

LEAST_TOKENS = 2000
LEAST_PROMPTS = 30
"""A smaller sample may fail a limit, but passes none: it has not met the estimator's long tail."""

_LARGEST_LOG_RATIO = 100  # which keeps the sums finite, and is far beyond any limit
_SURE = 1e-4
_ROUNDING = 1e-4  # Engines sum a softmax in float32, and so differ by a constant.
_SURPRISE = 14  # e to the minus this is under one in a million


def token_klds(nll: Floats, reference_nll: Floats) -> Floats:
    """Returns each token's estimate, which is never negative."""
    log_ratios = np.minimum(nll - reference_nll, _LARGEST_LOG_RATIO)
    return np.asarray(np.expm1(log_ratios) - log_ratios)


def sampled_kld(prompts: Ints, nll: Floats, reference_nll: Floats) -> Ends:
    """Returns the estimate, with a 95% interval that takes each prompt for one draw.

    The mean of `token_klds` is precise, but too low by the reference's probability of all that the
    server never draws. The mean log ratio is noisy, and misses nothing.
    """
    clusters = np.unique_inverse(prompts)[1]
    tokens, klds, log_ratios = (
        np.bincount(clusters, values).astype(float)
        for values in (None, token_klds(nll, reference_nll), reference_nll - nll)
    )
    value, low, high = positive_harm(klds, tokens)
    plain = paired_mean(log_ratios, tokens)
    if high is None or plain.high is None:
        return value, None, None
    never_drawn = paired_mean(log_ratios - klds, tokens)
    if (never_drawn.value or 0) > _ROUNDING and (p_value(never_drawn) or 0) < _SURE:
        return plain.value, max(plain.low or 0, low or 0), plain.high
    # A sample that lacks the long tail also looks precise, so allow one more prompt like the worst.
    return value, low, max(high + klds.max() / tokens.sum(), plain.high)


def is_enough(tokens: int, prompts: int) -> bool:
    return tokens >= LEAST_TOKENS and prompts >= LEAST_PROMPTS


def is_beyond_chance(happened: Floats, probabilities: Floats) -> bool:
    """Says whether events came too often or too seldom, by Freedman's inequality."""
    variance = max(float(np.sum(probabilities * (1 - probabilities))), 0)
    allowed = _SURPRISE / 3 + math.sqrt(_SURPRISE**2 / 9 + 2 * _SURPRISE * variance)
    return abs(float(np.sum(happened - probabilities))) > allowed
