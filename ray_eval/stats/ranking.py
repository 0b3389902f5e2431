"""Ranks models on one text, and ties those that a paired test cannot tell apart."""

import math

import numpy as np
import polars as pl

from ray_eval.stats.intervals import Floats, clusters_of, freedom_of
from ray_eval.stats.paired import ALPHA

GROUPS = 64


def grouped_sums(spans: pl.DataFrame) -> list[list[float]]:
    """Deals the clusters' loss and bytes into a few groups, which is enough to rank by."""
    _, cluster = clusters_of(spans["document"].to_numpy())
    return [np.bincount(cluster % GROUPS, spans[n].to_numpy()).tolist() for n in ("nll", "bytes")]


def grouped_mistakes(questions: pl.DataFrame) -> list[list[float]]:
    """Deals likewise a task's wrong answers and its questions, each times its `weight`."""
    group = questions["document"].to_numpy() % GROUPS
    weights = questions["weight"].to_numpy()
    wrong = 1 - questions["acc"].to_numpy().astype(float)
    return [np.bincount(group, sums).tolist() for sums in (wrong * weights, weights)]


def ranks(nll: Floats, sizes: Floats) -> list[int]:
    """Ranks rows of grouped sums, given the best first. A tie with a rank's first shares it."""
    from scipy.special import stdtrit

    models, groups = nll.shape
    if models < 2 or groups < 2:  # nothing can be tested, so only equal values tie
        listed = (nll.sum(1) / sizes.sum(1)).tolist()
        return [listed.index(value) + 1 for value in listed]
    totals = nll.sum(1, keepdims=True)
    of = sizes.sum(1, keepdims=True)
    with np.errstate(all="ignore"):
        values = (totals / of)[:, 0].tolist()
        without_each = (totals - nll) / (of - sizes)
    # The distance between two of these rows is the jackknife error of their difference.
    spread = (without_each - without_each.mean(1, keepdims=True)) * math.sqrt(1 - 1 / groups)
    critical = -float(stdtrit(freedom_of(sizes[0]), ALPHA / (models * (models - 1))))
    first = 0
    found = []
    for row in range(models):
        apart = spread[row] - spread[first]
        if values[row] - values[first] > critical * math.sqrt(apart @ apart):
            first = row
        found.append(first + 1)
    return found
