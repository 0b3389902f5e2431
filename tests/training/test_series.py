"""Training runs that start over, resume and go back, on one store."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ray_eval
from ray_eval import EvaluationError, Evaluator
from ray_eval.engines.live.ranks import Ranks
from ray_eval.training import writing

TEXTS = ["a" * length for length in range(5, 25)]


def model_with(ppl):
    """It gives `a` the probability 1/ppl everywhere."""
    model = nn.Embedding(2, 2).requires_grad_(False)
    model.weight.data[:] = torch.tensor([0, math.log(ppl - 1)])
    return model


def evaluator_in(out, texts=TEXTS, name="val", **keys):
    return Evaluator({"source": texts, "name": name}, ["a", "b"], {"context": 32}, out=out, **keys)


def train(evaluator, ppl_by_step):
    return [evaluator(model_with(ppl), step)["series"][0] for step, ppl in ppl_by_step.items()]


def curves(out):
    """Returns the perplexities in `latest`, by series and step."""
    found = {}
    for series, step, ppl in ray_eval.open(out).latest.collect()["series", "step", "ppl"].rows():
        found.setdefault(series, {})[step] = round(ppl, 3)
    return found


def regressions(out):
    changes = ray_eval.open(out).changes.filter("is_regression").collect()
    return set(changes["model", "reference"].rows())


@pytest.mark.parametrize("is_one_evaluator", [False, True])
def test_a_run_that_starts_over_gets_a_name_of_its_own(tmp_path, is_one_evaluator):
    runs = {
        "training": {0: 9, 20: 4, 40: 2},
        "training-2": {0: 9, 30: 8, 40: 7},
        "training-3": {0: 20, 20: 15},
    }
    first = evaluator_in(tmp_path)
    for series, steps in runs.items():
        assert set(train(first if is_one_evaluator else evaluator_in(tmp_path), steps)) == {series}
    assert curves(tmp_path) == runs
    assert not regressions(tmp_path)


def test_runs_that_start_at_the_same_moment_get_different_names(tmp_path, monkeypatch):
    def copy_together(*arguments):
        both_have_names.wait(20)
        copy(*arguments)

    both_have_names = threading.Barrier(2)
    copy = writing.copy_result
    monkeypatch.setattr(writing, "copy_result", copy_together)
    runs = [evaluator_in(tmp_path), evaluator_in(tmp_path)]
    calls = [one._job.score(model_with(9), 0, Ranks()) for one in runs]
    with ThreadPoolExecutor(2) as pool:
        written = pool.map(lambda one, call: one._writer.write(call), runs, calls)
        assert len({results[0].series for results in written}) == 2
    assert not list(tmp_path.glob("cache/series/*/*"))


@pytest.mark.parametrize(
    ("resumed", "corpus"),
    [
        ({40: 7, 60: 6, 80: 5}, {}),
        ({20: 8, 40: 7, 60: 6}, {}),
        ({30: 7.5, 50: 7}, {}),
        ({30: 7.5, 50: 7}, {"texts": [*TEXTS, "aaa"]}),
        ({40: 7, 50: 6}, {"texts": [*TEXTS, "aaa"], "name": "renamed"}),
    ],
)
def test_a_resumed_run_is_not_compared_with_the_steps_that_it_abandoned(tmp_path, resumed, corpus):
    train(evaluator_in(tmp_path), {0: 9, 20: 8, 40: 3, 60: 2})
    assert set(train(evaluator_in(tmp_path, **corpus), resumed)) == {"training"}
    assert curves(tmp_path)["training"] == {0: 9, 20: 8} | resumed
    assert not regressions(tmp_path)


def test_it_is_still_compared_with_the_steps_that_it_came_from(tmp_path):
    train(evaluator_in(tmp_path), {0: 3, 20: 2})
    train(evaluator_in(tmp_path), {0: 9, 20: 8, 40: 3})
    train(evaluator_in(tmp_path), {40: 8.5})
    assert regressions(tmp_path) == {("training-2/step-40", "training-2/step-20")}


def test_a_resumed_run_is_known_by_a_step_that_it_repeats(tmp_path):
    train(evaluator_in(tmp_path), {0: 9, 20: 8})
    train(evaluator_in(tmp_path), {0: 8, 20: 2})
    assert train(evaluator_in(tmp_path), {20: 8, 40: 7}) == ["training"] * 2


def test_a_run_that_could_be_one_of_two_takes_neither_ones_series(tmp_path):
    runs = {"training": {0: 9, 20: 8, 40: 7}, "training-2": {0: 5, 20: 4, 40: 3, 60: 2.5, 80: 2}}
    for steps in runs.values():
        train(evaluator_in(tmp_path), steps)
    resumed = evaluator_in(tmp_path)
    resumed.start_from(40)
    train(resumed, {60: 6})
    assert curves(tmp_path) == runs | {"training-3": {60: 6}}
    assert not regressions(tmp_path)


def test_a_step_that_is_reproduced_returns_to_the_series(tmp_path):
    steps = {0: 9, 20: 8, 40: 3, 60: 2}
    train(evaluator_in(tmp_path), steps)
    train(evaluator_in(tmp_path), {20: 8, 40: 3, 60: 2})
    assert curves(tmp_path) == {"training": steps}


def test_a_rollback_abandons_steps_and_a_late_or_repeated_one_does_not(tmp_path):
    evaluator = evaluator_in(tmp_path)
    train(evaluator, {0: 9, 20: 8, 60: 2, 40: 3})
    train(evaluator, {20: 8})
    assert curves(tmp_path) == {"training": {0: 9, 20: 8, 40: 3, 60: 2}}
    train(evaluator, {40: 7, 60: 6})
    assert curves(tmp_path) == {"training": {0: 9, 20: 8, 40: 7, 60: 6}}
    assert not regressions(tmp_path)


def test_other_weights_at_the_last_step_are_compared_with_the_old_ones(tmp_path):
    evaluator = evaluator_in(tmp_path)
    for steps in {0: 9, 100: 3}, {100: 8}:
        train(evaluator, steps)
    assert regressions(tmp_path) == {("training/step-100", "training/step-100")}


def test_a_resumed_run_that_is_worse_than_every_stored_one_regresses(tmp_path):
    for steps in {0: 9, 40: 7}, {0: 5, 40: 3}:
        train(evaluator_in(tmp_path), steps)
    train(evaluator_in(tmp_path), {60: 8})
    assert regressions(tmp_path) == {("training-2/step-60", "training-2/step-40")}


def test_a_resumed_run_that_loads_damaged_weights_regresses_at_once(tmp_path):
    train(evaluator_in(tmp_path), {0: 50, 500: 3, 1000: 2})
    resumed = evaluator_in(tmp_path)
    resumed.start_from(500)
    train(resumed, {500: 20, 1000: 10})
    assert regressions(tmp_path) == {("training/step-500", "training/step-500")}


def test_a_try_that_died_early_is_not_taken_for_the_run_that_resumes(tmp_path):
    for steps in {0: 50}, {0: 50, 500: 4, 1000: 3}, {1500: 20}:
        train(evaluator_in(tmp_path), steps)
    assert regressions(tmp_path) == {("training-2/step-1500", "training-2/step-1000")}


@pytest.mark.parametrize("ppl", [2.9, 8])
def test_a_run_on_other_text_is_not_taken_for_the_run_that_resumes(tmp_path, ppl):
    train(evaluator_in(tmp_path), {0: 9, 500: 3})
    train(evaluator_in(tmp_path, ["ab" * 9, "ba" * 7], "code"), {0: 9, 500: 4})
    assert train(evaluator_in(tmp_path), {1000: ppl}) == ["training"]
    assert len(regressions(tmp_path)) == (ppl > 3)


def test_a_restarted_run_may_roll_back_to_a_step_from_before_the_restart(tmp_path):
    train(evaluator_in(tmp_path), {0: 9, 20: 8, 40: 5, 60: 4})
    redone = {20: 8, 40: 5.5, 60: 4.5}
    evaluator = evaluator_in(tmp_path)
    for steps in {80: 4}, redone:
        train(evaluator, steps)
    assert curves(tmp_path)["training"] == {0: 9} | redone
    assert not regressions(tmp_path)


def test_other_weights_at_step_0_start_another_run_and_the_same_ones_do_not(tmp_path):
    evaluator = evaluator_in(tmp_path)
    assert [train(evaluator, {0: ppl})[0] for ppl in (9, 9, 10)] == [
        *["training"] * 2,
        "training-2",
    ]
    assert not regressions(tmp_path)


def test_a_rollback_may_go_on_at_new_steps(tmp_path):
    redone = {20: 8, 30: 7, 50: 6}
    evaluator = evaluator_in(tmp_path)
    train(evaluator, {0: 9, 20: 8, 60: 2})
    train(evaluator, redone)
    assert curves(tmp_path)["training"] == {0: 9, 20: 8} | redone
    assert not regressions(tmp_path)


def test_a_run_that_is_alive_takes_back_the_steps_after_one_that_another_filled_in(tmp_path):
    train(evaluator_in(tmp_path, series="a"), {10: 9, 30: 2})
    alive = evaluator_in(tmp_path, series="a")
    train(alive, {40: 1.9})
    train(evaluator_in(tmp_path, series="a"), {20: 8})
    train(alive, {50: 4})
    assert curves(tmp_path) == {"a": {10: 9, 20: 8, 30: 2, 40: 1.9, 50: 4}}
    assert regressions(tmp_path) == {("a/step-50", "a/step-40")}


@pytest.mark.parametrize("start", [0, 20])
def test_a_restart_that_reaches_the_same_regression_raises_again(tmp_path, start):
    for first in 0, start:
        evaluator = evaluator_in(tmp_path, watch={"fail_on_regression": True})
        evaluator.start_from(first)
        train(evaluator, {} if first else {0: 9, 20: 3})
        with pytest.raises(EvaluationError, match=r"step-40 on val.* against training.*/step-20"):
            train(evaluator, {40: 8})


def test_a_named_series_keeps_its_name_when_it_starts_over(tmp_path):
    train(evaluator_in(tmp_path, series="run"), {0: 3, 20: 2})
    train(evaluator_in(tmp_path, series="run"), {0: 9, 10: 8})
    assert curves(tmp_path) == {"run": {0: 9, 10: 8}, "run (abandoned from step 0)": {20: 2}}
    assert not regressions(tmp_path)


def test_two_evaluators_of_one_run_share_its_series(tmp_path):
    for series in "training", "training-2":
        pair = evaluator_in(tmp_path), evaluator_in(tmp_path, TEXTS[:5], "few")
        for step, ppl in (0, 9), (20, 8):
            assert [train(evaluator, {step: ppl}) for evaluator in pair] == [[series]] * 2


def test_steps_that_are_scored_on_a_new_corpus_abandon_nothing(tmp_path):
    train(evaluator_in(tmp_path), {0: 9, 20: 8})
    train(evaluator_in(tmp_path, ["ab" * 9, "ba" * 7], "new"), {10: 8.5})
    assert set(curves(tmp_path)) == {"training"}


def test_a_baseline_in_the_default_series_is_the_runs_own_step(tmp_path):
    for steps in {0: 3, 20: 2}, {0: 9, 20: 8}:
        train(evaluator_in(tmp_path, watch={"baseline": "training/step-0"}), steps)
    changes = ray_eval.open(tmp_path).changes.filter(against="baseline").collect()
    assert sorted(changes["reference"]) == ["training-2/step-0", "training/step-0"]


def test_every_call_is_accounted_for(tmp_path, capsys):
    many = TEXTS * 30
    train(evaluator_in(tmp_path, many), {0: 9, 20: 8})
    train(evaluator_in(tmp_path, [*many, "ab"]), {40: 12})
    evaluator = evaluator_in(tmp_path, ["b" * length for length in range(5, 9)])
    train(evaluator, {60: 8})
    with pytest.raises(EvaluationError):
        evaluator(model_with(math.nan), 80)
    assert ray_eval.open(tmp_path).outcomes.collect().sort("model")["model", "verdict"].rows() == [
        ("training/step-0", "first of its series"),
        ("training/step-20", "no worse"),
        ("training/step-40", "regressed"),
        ("training/step-60", "not compared"),
        ("training/step-80", "failed"),
    ]
    assert "training/step-60 on val is not compared" in capsys.readouterr().err
