import math

import numpy as np
import pytest
from scipy import stats

from ray_eval.stats.intervals import clusters_of, measures, ratio_of_sums


def test_the_interval_is_the_jackknife_with_students_t():
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, 500, 12).astype(float)
    nll = tokens * rng.normal(3, 0.4, 12)
    without = np.array([np.delete(nll, g).sum() / np.delete(tokens, g).sum() for g in range(12)])
    error = math.sqrt(11 / 12 * ((without - without.mean()) ** 2).sum())
    mean = nll.sum() / tokens.sum()
    assert ratio_of_sums(nll, tokens)[:4] == pytest.approx(
        (mean, error, *stats.t.interval(0.95, 11, mean, error))
    )


def test_with_equal_clusters_it_is_the_textbook_error():
    means = np.array([1.0, 2.0, 4.0, 8.0])
    assert ratio_of_sums(means * 10, np.full(4, 10.0)).error == pytest.approx(stats.sem(means))


def test_few_documents_fall_back_on_blocks_of_neighbouring_spans():
    unit, clusters = clusters_of(np.repeat(np.arange(7), 10))
    assert unit == "block"
    assert (np.diff(clusters) >= 0).all()
    assert sorted(np.bincount(clusters)) == [3] * 10 + [4] * 10
    unit, clusters = clusters_of(np.array([0, 0, 2, 3, 5, 8, 9, 11, 12]))
    assert (unit, clusters.tolist()) == ("document", [0, 0, 1, 2, 3, 4, 5, 6, 7])


def test_the_interval_covers_the_truth_on_correlated_losses():
    """60 documents of uneven length, each with a difficulty that all its tokens share."""
    rng, trials, truth = np.random.default_rng(0), 2000, 3.0
    covered = covered_in_bytes = covered_if_independent = 0
    for _ in range(trials):
        tokens = np.ceil(rng.lognormal(5.5, 0.8, 60)).astype(np.int64)
        losses = rng.gamma(1.5, np.repeat(truth * rng.gamma(100, 1 / 100, 60), tokens) / 1.5)
        starts = np.cumsum(tokens) - tokens
        spans = {
            "document": np.arange(60),
            "tokens": tokens,
            "bytes": rng.poisson(4 * tokens),
            "chars": tokens,
            "nll": np.add.reduceat(losses, starts),
            "nll_squared": np.add.reduceat(losses**2, starts),
        }
        found = measures(spans, None)
        covered += found["ppl_low"] <= math.exp(truth) <= found["ppl_high"]
        covered_in_bytes += found["bpb_low"] <= truth / 4 / math.log(2) <= found["bpb_high"]
        covered_if_independent += abs(math.log(found["ppl"]) - truth) <= 1.96 * found["nll_se_iid"]
    print("coverage:", covered / trials, covered_in_bytes / trials, covered_if_independent / trials)
    assert 0.92 <= covered / trials <= 0.97
    assert 0.92 <= covered_in_bytes / trials <= 0.97
    assert covered_if_independent / trials < 0.6
