"""Stores of training runs with chosen luck, and the test of two recipes written out by hand."""

import numpy as np
import pytest
from scipy import stats

from tests.support.stored import add_result

DOCUMENTS = 40
DIFFICULTY = np.random.default_rng(0).normal(3, 0.3, DOCUMENTS)


def add_runs(out, name, lucks, steps=(100, 200), change=0, first_seed=1, **columns):
    """Returns the last step's losses, with a row for each run."""
    draw = np.random.default_rng(list(name.encode()))
    last = []
    for seed, luck in enumerate(lucks, first_seed):
        series = f"runs/{name}-seed{seed}/step-*"
        for step in steps:
            losses = DIFFICULTY + change + luck + 10 / (step + 10) + draw.normal(0, 0.01, DOCUMENTS)
            model = series.replace("*", str(step))
            add_result(out, model, losses, 2, series=series, step=step, **columns)
        last.append(losses)
    return np.array(last)


def by_hand(*members, flips=None):
    """Each member has both recipes' scores by run and document. Documents are of one length.

    `flips` has, for each task, the change in score that one flipped answer makes.
    """
    a, b = (np.mean([member[side].mean(1) for member in members], 0) for side in (0, 1))
    terms = [(own.var(ddof=1) / len(own), len(own) - 1) for own in (a, b)]
    for (of_a, of_b), flip in zip(members, flips or [0] * len(members), strict=True):
        changes = (of_b.mean(0) - of_a.mean(0)) / len(members)
        least = 2 * (flip / len(members)) ** 2
        terms.append((max(changes.var(ddof=1) / len(changes), least), len(changes) - 1))
    variances, degrees = np.array(terms).T
    t = stats.t(variances.sum() ** 2 / (variances**2 / degrees).sum(), 0, variances.sum() ** 0.5)
    value = b.mean() - a.mean()
    ends = [value, *(value + np.array(t.interval(0.95)))]
    return np.array(ends), 2 * t.sf(abs(value)), variances[:2].sum() / variances.sum()


def check_estimate(row, name, expected, rel=1e-6):
    assert [row[name + end] for end in ("", "_low", "_high")] == pytest.approx(expected, rel=rel)
