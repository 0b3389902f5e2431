import numpy as np
import pytest
from scipy import stats

from benchmarks import recipes
from ray_eval.stats.runs import Contrast, Sums, Variance

NONE = Variance(0, 1)


def ends(contrast):
    return [*contrast.estimate().ends[1:], contrast.p_value]


def textbook(test):
    return pytest.approx([*test.confidence_interval(), test.pvalue])


def test_without_noise_from_documents_it_is_the_wider_of_welchs_and_the_pooled_test():
    a, close, apart = np.array([1, 1.3, 0.8, 1.1, 0.9]), np.array([1.4, 1.41]), np.array([1.0, 2])
    assert ends(Contrast(a, apart, NONE)) == textbook(stats.ttest_ind(apart, a, equal_var=False))
    assert ends(Contrast(a, close, NONE)) == textbook(stats.ttest_ind(close, a))
    assert ends(Contrast(a, close[:1], NONE)) == textbook(stats.ttest_ind(close[:1], a))


def test_with_one_run_each_it_is_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(3, 1, (2, 1, 12))
    contrast = Contrast.of(Sums(a, np.ones_like(a)), Sums(b, np.ones_like(b)))
    assert ends(contrast) == textbook(stats.ttest_rel(b[0], a[0]))


@pytest.mark.parametrize("runs", recipes.RUNS)
@pytest.mark.parametrize("noise", recipes.NOISES)
def test_equal_recipes_are_seldom_told_apart(runs, noise):
    trials = 1000
    alarms = round(trials * recipes.share_told_apart(runs, recipes.NOISES[noise], trials))
    # `make bench-recipes` has enough trials to hold the share itself against 6%.
    assert stats.binomtest(alarms, trials, 0.05, "greater").pvalue > 0.01


def test_a_difference_of_four_times_the_noise_is_mostly_found():
    assert recipes.share_told_apart((3, 3), recipes.NOISES["runs"], 500, 0.08) > 0.85


def margin(runs, run_variance, of_documents, freedom):
    """Of two recipes with as many runs and as much noise."""
    terms = np.array([run_variance / runs, run_variance / runs, of_documents])
    degrees = terms.sum() ** 2 / (terms**2 / [runs - 1, runs - 1, freedom]).sum()
    return stats.t.ppf(0.975, degrees) * terms.sum() ** 0.5


@pytest.mark.parametrize(
    ("spread", "of_documents", "kinds"),
    [(1, 0.01, "runs"), (0.05, 1, "documents"), (0.4, 0.15, "either"), (1, 1, "both")],
)
def test_what_it_asks_for_is_the_least_that_would_decide(spread, of_documents, kinds):
    scores = spread * np.array([-1.0, 0, 1])
    needed = Contrast(scores, scores + 1, Variance(of_documents, 99)).needed(100)

    def decides(runs, documents):
        growth = 1 + documents / 100
        return margin(3 + runs, spread**2, of_documents / growth, 99 * growth) < 1

    assert needed.takes_both == (kinds == "both")
    if kinds == "both":
        assert decides(needed.runs, needed.documents)
        assert not decides(100, 0)
        assert not decides(0, 9000)
        return
    assert (bool(needed.runs), bool(needed.documents)) == (kinds != "documents", kinds != "runs")
    assert not needed.runs or decides(needed.runs, 0) > decides(needed.runs - 1, 0)
    assert not needed.documents or decides(0, needed.documents) > decides(0, needed.documents - 1)


def test_members_on_one_text_do_not_average_their_noise_away():
    member = Contrast(np.zeros(1), np.ones(1), Variance(4, 50))
    assert Contrast.mean([member] * 2, "ab").of_documents == pytest.approx((2, 100))
    assert Contrast.mean([member] * 2, "aa").of_documents == pytest.approx((4, 50))


@pytest.mark.parametrize("flips", range(8))
def test_a_few_flipped_answers_decide_what_an_exact_test_would(flips):
    right = (np.arange(200) < flips)[None].astype(float)
    ones = np.ones_like(right)
    contrast = Contrast.of(Sums(0 * right, ones), Sums(right, ones)).of_answers(200)
    assert (contrast.p_value < 0.05) == (2 * 0.5**flips < 0.05)
    assert contrast.estimate().high > flips / 200
