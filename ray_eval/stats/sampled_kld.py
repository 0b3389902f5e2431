"""Estimates KL(server ‖ reference) from tokens that the server drew. See docs/statistics.md."""

import math

import numpy as np

from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import Floats
from ray_eval.stats.paired import Ends, positive_harm

LEAST_TOKENS = 2000
LEAST_PROMPTS = 30
"""A smaller sample may fail a limit, but passes none: it has not met the estimator's long tail."""

_LARGEST_LOG_RATIO = 100  # which keeps the sums finite, and is far beyond any limit
_SURPRISE = 14  # e to the minus this is under one in a million


def token_klds(nll: Floats, reference_nll: Floats) -> Floats:
    """Returns each token's unbiased estimate, which is never negative."""
    log_ratios = np.minimum(nll - reference_nll, _LARGEST_LOG_RATIO)
    return np.asarray(np.expm1(log_ratios) - log_ratios)


def sampled_kld(prompts: Ints, klds: Floats) -> Ends:
    """Returns their mean, with a 95% interval that takes each prompt for one draw."""
    clusters = np.unique_inverse(prompts)[1]
    sums, tokens = (np.bincount(clusters, own).astype(float) for own in (klds, None))
    value, low, high = positive_harm(sums, tokens)
    # A sample that lacks the long tail also looks precise, so allow one more prompt like the worst.
    return value, low, high and high + sums.max() / tokens.sum()


def is_enough(tokens: int, prompts: int) -> bool:
    return tokens >= LEAST_TOKENS and prompts >= LEAST_PROMPTS


def is_beyond_chance(happened: Floats, probabilities: Floats) -> bool:
    """Says whether events came too often or too seldom, by Freedman's inequality."""
    variance = max(float(np.sum(probabilities * (1 - probabilities))), 0)
    allowed = _SURPRISE / 3 + math.sqrt(_SURPRISE**2 / 9 + 2 * _SURPRISE * variance)
    return abs(float(np.sum(happened - probabilities))) > allowed
