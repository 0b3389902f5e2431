"""Whether a sample is precise enough, and if not, how far to go before looking again."""

import math
from dataclasses import replace

import numpy as np

from ray_eval.stats.estimation import TAIL, Sample
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import grown

# The planned looks. No further at once, since a small sample may overrate what is needed.
_STEPS = 2 ** (np.arange(1, 9) / 4)
_NONE_SEEN = -math.log(TAIL)  # the upper end of a Poisson count of 0


def next_look(
    look: Floats, sample: Sample, precision: float | None, per_domain: float | None
) -> Floats | None:
    """None if this one is precise enough."""
    times = np.full(len(look), _growth(sample, precision) if precision else 1.0)
    if per_domain:
        times = np.maximum(times, [_growth(sample[r], per_domain) for r in sample.by_domain()])
    return None if (times == 1).all() else grown(look, times)


def next_look_at_answers(
    look: Floats, mistakes: Sample, precision: float | None, per_domain: float | None
) -> Floats | None:
    """For a task's accuracy, to so many points. A wrong answer has a loss of 1."""
    ones = np.ones(len(mistakes.nll), np.int64)
    domains = mistakes.domains if per_domain else ones - 1  # as the accuracy is estimated
    sample = replace(mistakes, tokens=ones, domains=domains, controls=mistakes.controls[:, :0])
    # A few answers that are all alike would pass for certainty.
    parts = [(sample, precision), *((sample[rows], per_domain) for rows in sample.by_domain())]
    for drawn, within in ((part.is_drawn, within) for part, within in parts if within):
        if drawn.sum() * within < _NONE_SEEN * (1 - drawn.mean()):
            return grown(look, 2)
    return next_look(look, sample, precision, per_domain)


def _growth(sample: Sample, precision: float) -> float:
    """The least step that promises to be enough. Every look costs a round, so others are passed."""
    total, allowed = sample.total, math.log1p(precision) * sample.tokens.sum()
    if (margin := total.margin()) <= allowed:
        return 1
    if math.isfinite(margin):
        chances = sample.chances[sample.is_drawn]
        for step in _STEPS:
            left = np.maximum(1 / (chances * step) - 1, 0) / np.maximum(1 / chances - 1, 1e-9)
            if margin**2 * np.average(left, weights=total.variances) <= allowed**2:
                return float(step)
    return float(_STEPS[-1])
