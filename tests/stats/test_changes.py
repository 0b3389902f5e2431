import math

import numpy as np
import pytest
from scipy import stats

from ray_eval.stats.changes import change, regressions

ONE_LONG = np.array([6000.0, *[40] * 7])


def spans_of(rises, tokens):
    sums = {"nll": (3 + rises) * tokens, "reference_nll": 3 * tokens}
    sizes = dict.fromkeys(["tokens", "bytes", "reference_bytes"], tokens)
    return sums | sizes | {"document": np.arange(len(tokens))}


def test_eight_documents_that_all_got_worse_are_a_regression_however_long_one_is():
    rises = np.array([1.5, *np.linspace(0.3, 0.9, 7)])
    found = change(spans_of(rises, ONE_LONG), 0.01)
    assert found["ppl_ratio_low"] < 1
    assert found["p_value"] == pytest.approx(stats.ttest_1samp(rises, math.log(1.01)).pvalue)
    assert regressions([found], 0.01) == [True]

    by_signs = change(spans_of(np.array([1.5, *[0.02] * 7]), ONE_LONG), 0.01)
    assert by_signs["p_value"] == pytest.approx(2 / 2**8)


def test_rises_under_min_change_do_not_vouch_for_one_long_document():
    spans = spans_of(np.array([0.05, *[0.002] * 7]), ONE_LONG)
    assert regressions([change(spans, 0.01)], 0.01) == [False]
    assert regressions([change(spans, 0.001)], 0.001) == [True]


def test_equal_documents_get_the_textbook_test_with_half_the_error():
    rises = np.random.default_rng(0).normal(0.02, 0.02, 20)
    found = change(spans_of(rises, np.full(20, 100.0)), 0.01, alpha=0.01)
    expected = stats.ttest_1samp(rises, 0)
    assert found["p_value"] == pytest.approx(expected.pvalue)
    ends = [math.log(found[f"ppl_ratio_{end}"]) for end in ("low", "high")]
    assert ends == pytest.approx(expected.confidence_interval(0.99))


@pytest.mark.parametrize(("documents", "sigma"), [(8, 0), (8, 2), (20, 1), (60, 2)])
def test_false_alarms_stay_under_5_percent_even_without_a_min_change(documents, sigma):
    draw = np.random.default_rng(0)
    alarms = []
    for _ in range(1000):
        tokens = np.ceil(draw.lognormal(5.5, sigma, documents))
        alarms += regressions([change(spans_of(draw.normal(0, 0.1, documents), tokens), 0)], 0)
    assert np.mean(alarms) <= 0.05


def test_rare_damage_is_seldom_taken_for_no_worse():
    """The true rise is 1%, and three quarters of it are in 1% of the documents."""
    draw = np.random.default_rng(0)
    highs = []
    for _ in range(500):
        tokens = np.ceil(draw.lognormal(4, 1.2, 1000))
        rises = draw.gamma(4, 0.0025 / 4, 1000) * (1 + 300 * (draw.random(1000) < 0.01))
        highs.append(change(spans_of(rises, tokens), 0.01)["ppl_ratio_high"])
    assert np.mean(np.log(highs) < 0.01) <= 0.05
