import itertools
import math

import numpy as np
import polars as pl
import pytest
from scipy import stats

from benchmarks.coverage import DOCUMENTS, SIGMAS, coverage, simulated
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import clusters_of, measures, ratio_of_sums
from ray_eval.stats.paired import by_domain, paired_measures


def test_the_interval_is_the_jackknife_with_students_t():
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, 500, 12).astype(float)
    nll = tokens * rng.normal(3, 0.4, 12)
    without = np.array([np.delete(nll, g).sum() / np.delete(tokens, g).sum() for g in range(12)])
    error = math.sqrt(11 / 12 * ((without - without.mean()) ** 2).sum())
    mean = nll.sum() / tokens.sum()
    freedom = (tokens**1.5).sum() ** 2 / (tokens**3).sum()
    assert ratio_of_sums(nll, tokens)[:4] == pytest.approx(
        (mean, error, *stats.t.interval(0.95, freedom, mean, error))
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
    assert 0.93 <= covered / trials <= 0.97
    assert 0.93 <= covered_in_bytes / trials <= 0.97
    assert covered_if_independent / trials < 0.6


@pytest.mark.parametrize(
    ("documents", "sigma", "corpora"),
    [
        *((documents, 2, 400) for documents in DOCUMENTS),
        *(
            pytest.param(*case, 2000, marks=pytest.mark.long)
            for case in itertools.product(DOCUMENTS, SIGMAS)
        ),
    ],
)
def test_every_interval_covers_the_truth_on_uneven_documents(documents, sigma, corpora):
    held = {name: share for name, (share, _) in coverage(documents, sigma, corpora).items()}
    assert min(held.values()) >= 0.93, held


def test_a_small_sample_of_uneven_documents_covers_its_source():
    draw, held = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens = np.ceil(draw.lognormal(5, 2, 24)).astype(int)
        nll = draw.normal(3, 0.3, 24) * tokens
        drawn = np.arange(24) < 22, np.full(24, 22 / 24)
        sample = Sample(nll, *drawn, tokens, np.zeros(24, int), np.zeros((24, 0)))
        margin = math.hypot(sample.total.margin(), sample.source_margin(tokens))
        held += abs(sample.total.value - 3 * tokens.sum()) <= margin
    assert held >= 930


def test_the_change_in_perplexity_includes_0_exactly_where_the_ratio_includes_1():
    spans = pl.DataFrame(simulated(np.random.default_rng(0), 8 * 200, 1.4))
    domains = by_domain(spans.with_columns(domain=pl.col("document") // 8))
    excludes = [one["ppl_ratio_low"] > 1 for one in domains]
    assert 20 < sum(excludes) < 180
    assert [one["ppl_delta_low"] > 0 for one in domains] == excludes
    for one in domains:
        assert one["ppl_delta"] == pytest.approx(one["ppl"] - one["reference_ppl"])


def test_an_outlier_widens_only_its_own_end_and_the_p_value_follows():
    """Among 100 equal documents, one is far beyond the others' residuals of about ±1."""
    rises = np.array([*np.tile([-1.0, 1.0], 50)[:99], 200])
    sizes = dict.fromkeys(["tokens", "bytes", "reference_bytes"], np.full(100, 100))
    spans = pl.DataFrame(sizes | {"document": np.arange(100), "nll": 300 + rises})
    spans = spans.with_columns(reference_nll=300.0)
    found = paired_measures(spans)
    plain = stats.ttest_1samp(rises / 100, 0)
    shift = (200 - rises.mean() - 8 * np.median(abs(rises - rises.mean()))) / 100 / 100
    margin = shift + stats.t.ppf(0.975, 99) * math.hypot(stats.sem(rises / 100), shift)
    assert math.log(found["ppl_ratio_high"]) == pytest.approx(rises.mean() / 100 + margin)
    assert math.log(found["ppl_ratio_low"]) == pytest.approx(plain.confidence_interval().low)
    assert found["p_value"] == pytest.approx(plain.pvalue)
    swapped = paired_measures(spans.rename({"nll": "reference_nll", "reference_nll": "nll"}))
    assert swapped["ppl_ratio_low"] == pytest.approx(1 / found["ppl_ratio_high"])
