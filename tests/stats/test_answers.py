import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

from ray_eval.stats.answers import paired_answers, task_measures
from ray_eval.stats.changes import regressions


def questions(right, weight=1.0):
    values = pl.Series(right, dtype=pl.Float64)
    alike = dict.fromkeys(["acc", "acc_norm", "answer_share", "nll", "chance"], values)
    return pl.DataFrame(alike).with_columns(weight=weight)


def both(theirs, ours):
    return questions(ours).hstack(questions(theirs).rename(lambda name: f"reference_{name}"))


@pytest.mark.parametrize("right", [0, 7, 20])
def test_accuracy_has_wilsons_interval(right):
    found = task_measures(questions(np.arange(20) < right))
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert (found["acc_low"], found["acc_high"]) == pytest.approx(expected, abs=1e-6)


def test_flips_get_mcnemars_exact_test():
    found = paired_answers(both([1] * 9 + [0] * 2 + [1] * 30, [0] * 9 + [1] * 2 + [1] * 30))
    assert (found["flipped_to_wrong"], found["flipped_to_right"]) == (9, 2)
    assert found["acc_delta"] == pytest.approx(-7 / 41)
    assert found["acc_p_value"] == pytest.approx(binomtest(2, 11).pvalue)


@pytest.mark.parametrize(("lost", "gained"), [(0.01, 0), (0.05, 0.02), (0.2, 0.2)])
def test_the_interval_of_a_change_holds_the_truth_even_where_few_answers_flip(lost, gained):
    rng, held = np.random.default_rng(0), 0
    for _ in range(400):
        moves = rng.choice([-1, 1, 0], 100, p=[lost, gained, 1 - lost - gained])
        found = paired_answers(both(moves < 0, moves > 0))
        held += found["acc_delta_low"] <= gained - lost <= found["acc_delta_high"]
    assert held / 400 >= 0.93


def test_a_sure_drop_in_accuracy_is_a_regression_whatever_the_loss_does():
    def change(delta, p):
        return {"ppl_ratio": 0.9, "p_value": 1.0, "acc_delta": delta, "acc_p_value": p}

    changes = [change(-0.05, 1e-4), change(0.05, 1e-4), change(-0.005, 1e-4), change(-0.05, 0.2)]
    assert regressions(changes, 0.01) == [True, False, False, False]
