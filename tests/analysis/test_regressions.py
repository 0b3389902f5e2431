import math
from dataclasses import replace

import numpy as np
import pytest

from ray_eval.analysis.regressions import ChangeFinder
from ray_eval.analysis.reviews import changes_in
from ray_eval.core.files import Location
from ray_eval.report.warnings import warnings_about_names
from ray_eval.stats.changes import change, regressions
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from ray_eval.store.store import Store
from tests.support.stored import add_result

MODELS, DOMAINS, DOCUMENTS, SIGMA, SIZE = 50, 20, 200, 0.02, 0.01


def simulated_nights(nights, seed):
    """Yields whether a night alarms falsely, and whether it finds a 2% rise in one domain."""
    draw = np.random.default_rng(seed)
    tokens = draw.lognormal(6, 0.7, DOMAINS * DOCUMENTS).round()
    losses, numbers = draw.normal(3, 0.5, len(tokens)), np.arange(len(tokens))
    parts = [slice(None), *(slice(at, at + DOCUMENTS) for at in numbers[::DOCUMENTS])]
    for _ in range(nights):
        changes = []
        for model in range(MODELS):
            differences = draw.normal(0, SIGMA, len(tokens))
            differences[:DOCUMENTS] += math.log(1.02) * (model == 0)
            spans = {"document": numbers, "tokens": tokens, "nll": (losses + differences) * tokens}
            spans |= {"reference_nll": losses * tokens, "bytes": tokens, "reference_bytes": tokens}
            changes += [
                change({name: sums[part] for name, sums in spans.items()}, 0) for part in parts
            ]
        # As many tests as three references make.
        flags = regressions(changes * 3, SIZE)[: len(changes)]
        yield any(flags[2:]), flags[1], any(regressions(changes[2:], 0)[len(parts) :])


@pytest.mark.parametrize("nights", [10, pytest.param(100, marks=pytest.mark.long)])
def test_false_alarms_are_rare_and_a_rise_in_one_domain_is_found(nights):
    false_alarms, found, without_a_size = np.mean(list(simulated_nights(nights, seed=0)), axis=0)
    assert false_alarms <= 0.05
    assert found >= 0.9
    assert without_a_size <= 0.1  # the correction alone holds at about 5%


def changes_of(out, *results, baseline=None, warnings=0):
    store = Store(Location.parse(str(out)))
    finder = ChangeFinder(store, indexed_results(store))
    reviews = finder.review(list(map(Result.from_row, results)), [baseline] * len(results), SIZE)
    changes = changes_in(reviews)
    finder.save(changes, f"run-{len(store.keys('changes'))}")
    assert len(set(finder.warnings)) == warnings
    return [change.to_row() for change in changes]


def alarms(out, *results, **options):
    rows = changes_of(out, *results, **options)
    return {(row["model"], row["reference"]) for row in rows if row["is_regression"]}


def at_level(out, model, level, **columns):
    losses = np.random.default_rng(round(level * 1000)).normal(level, 1e-3, 20)
    return add_result(out, model, losses, **columns)


def step(out, number, level):
    return at_level(out, f"s{number}", level, series="s", step=number)


def test_slow_decay_in_one_domain_shows_against_its_best_and_against_a_baseline(tmp_path):
    draw = np.random.default_rng(0)
    base = draw.normal(3, 0.5, 60)
    add_result(tmp_path, "other tokenizer", base - 0.1, domains=2, tokens=50)
    add_result(tmp_path, "other text", base - 1, series="s", step=0, corpus_fingerprint="g")
    for n in range(1, 5):
        losses = base + np.repeat([0.006 * n, -0.05 * n], 30) + draw.normal(0, 1e-3, 60)
        last = add_result(tmp_path, f"s{n}", losses, domains=2, series="s", step=n)
    add_result(tmp_path, "s5", base - 1, domains=2, series="s", step=5)

    rows = changes_of(tmp_path, last, baseline="other tokenizer")
    assert [row["model"] for row in rows] == ["s4"] * 9 + ["s5"] * 6  # s4 came late
    flagged = {
        (r["against"], r["reference"], r["domain"]): r["ppl_ratio"]
        for r in rows
        if r["is_regression"]
    }
    assert flagged == pytest.approx(
        {
            ("best", "s1", "d0"): math.exp(0.018),
            ("baseline", "other tokenizer", "d0"): math.exp(0.124),
        },
        abs=1e-3,
    )
    assert changes_of(tmp_path, last, baseline="other tokenizer") == []


def test_a_large_change_that_is_not_sure_is_no_regression(tmp_path):
    add_result(tmp_path, "m", [3.0] * 10)
    previous, _ = changes_of(tmp_path, add_result(tmp_path, "m", [3.0] * 9 + [4.0]))
    assert (previous["ppl_ratio"], previous["is_regression"]) == (
        pytest.approx(math.exp(0.1)),
        False,
    )


def test_a_step_that_comes_late_shows_that_the_next_one_regressed(tmp_path):
    first, third = step(tmp_path, 1, 3), step(tmp_path, 3, 2.8)
    assert alarms(tmp_path, first, third) == set()
    assert alarms(tmp_path, first, step(tmp_path, 2, 2.5), third) == {("s3", "s2")}
    assert changes_of(tmp_path, first, third) == []


def test_a_baseline_that_comes_late_meets_the_newest_step(tmp_path):
    steps = [step(tmp_path, n, 3 - n / 10) for n in (1, 2, 3)]
    assert alarms(tmp_path, *steps, baseline="b", warnings=1) == set()
    at_level(tmp_path, "b", 2)
    assert alarms(tmp_path, *steps, baseline="b") == {("s3", "b")}


def test_a_baseline_is_met_in_the_same_dtype_unless_it_has_newer_weights(tmp_path):
    at_level(tmp_path, "b", 3, revision="1")
    at_level(tmp_path, "b", 2, revision="1", dtype="bfloat16")
    assert alarms(tmp_path, at_level(tmp_path, "m", 2.9), baseline="b") == set()
    at_level(tmp_path, "b", 2.1, revision="2", dtype="bfloat16")
    assert alarms(tmp_path, at_level(tmp_path, "n", 2.8), baseline="b") == {("n", "b")}


def test_one_model_on_two_engines_does_not_replace_itself(tmp_path):
    both = at_level(tmp_path, "m", 2), at_level(tmp_path, "m", 3, engine="vllm")
    assert changes_of(tmp_path, *both) == []


def test_weights_that_were_overwritten_are_not_the_best_so_far(tmp_path):
    step(tmp_path, 1, 2)
    step(tmp_path, 1, 3)
    assert alarms(tmp_path, step(tmp_path, 2, 2.9)) == set()


def test_models_without_steps_follow_the_order_of_the_job(tmp_path):
    at_level(tmp_path, "retired", 3.5, series="s")
    at_level(tmp_path, "stepped", 1, series="s", step=0)
    new, old = (at_level(tmp_path, n, level, series="s") for n, level in (("a", 3), ("b", 2)))
    rows = changes_of(tmp_path, old, new)
    pairs = {(row["model"], row["reference"], row["is_regression"]) for row in rows}
    assert pairs == {("b", "retired", False), ("a", "b", True)}
    assert changes_of(tmp_path, old) == []  # on a night when the later one is absent


def test_a_final_checkpoint_without_a_step_is_not_taken_for_a_first(tmp_path):
    at_level(tmp_path, "run/step-1", 2, series="run/step-*", step=1)
    results = [Result.from_row(at_level(tmp_path, name, 3)) for name in ("run/step-final", "other")]
    store = open_store(str(tmp_path))
    finder = ChangeFinder(store, indexed_results(store))
    final, other = (finder.verdict(one, True) for one in finder.review(results, [None] * 2, SIZE))
    assert (final.name, other.name) == ("not compared", "first of its series")
    assert "no step in the series run/step-*" in final.reason


def test_names_that_may_be_steps_are_not_taken_for_firsts(tmp_path):
    names = "gpt-900", "gpt-1000", "opt-125m", "opt-350m"
    results = [Result.from_row(at_level(tmp_path, name, 3)) for name in names]
    store = open_store(str(tmp_path))
    finder = ChangeFinder(store, indexed_results(store))
    verdicts = [finder.verdict(one, True) for one in finder.review(results, [None] * 4, SIZE)]
    assert [one.name == "not compared" for one in verdicts] == [False, True, False, False]
    assert "gpt-900" in verdicts[1].reason


def test_eight_uneven_documents_that_all_got_worse_are_found_among_many_comparisons():
    tokens = np.array([20_000, *[100] * 7])
    sizes = {"document": np.arange(8), "tokens": tokens, "bytes": tokens, "reference_bytes": tokens}
    draw = np.random.default_rng(0)

    def night(rise):
        rises = [draw.normal(0, 0.1, 8) for _ in range(50)]
        rises[0] += rise * np.array([1, *[0.6] * 7])
        spans = [sizes | {"reference_nll": 3 * tokens, "nll": (3 + one) * tokens} for one in rises]
        return regressions([change(one, SIZE) for one in spans], SIZE)

    assert all(night(1.5)[0] for _ in range(10))
    assert np.mean([any(night(0)) for _ in range(100)]) <= 0.05


def test_no_alarm_repeats_for_new_names_or_a_second_scoring(tmp_path):
    step(tmp_path, 1, 2)
    step(tmp_path, 2, 2.5)
    steps = [step(tmp_path, 1, 2), step(tmp_path, 2, 3)]
    assert alarms(tmp_path, *steps) == {("s2", "s1"), ("s2", "s2")}
    assert alarms(tmp_path, step(tmp_path, 1, 2), step(tmp_path, 2, 3)) == set()
    store = open_store(str(tmp_path))
    renamed = [row | {"model": f"t{row['step']}", "series": "t"} for row in steps]
    renamed = [store.list_again(Result.from_row(row)).to_row() for row in renamed]
    assert alarms(tmp_path, *renamed) == set()


def test_series_that_seem_misread_are_warned_of(tmp_path):
    stored = Result.from_row(step(tmp_path, 1, 3))

    def doubts(*rows):
        named = [replace(stored, model=model, series=series, step=n) for model, series, n in rows]
        return list(warnings_about_names(named))

    assert doubts(*((f"{r}/s{n}", f"{r}/s*", n) for n, r in enumerate("abc"))) == []
    assert "b has no step" in doubts(("a", "s", 1), ("b", "s", None))[0]
    assert "a and b have the same step" in doubts(("a", "s", 1), ("b", "s", 1))[0]
    assert "not compared" in doubts(*((f"s{n}-{r}", f"s*-{r}", n) for n, r in enumerate("xyz")))[0]

    numbered = [(f"adam/{n}", "adam/*", n) for n in (42, 43)]
    assert doubts(*numbered) == []
    stored = replace(stored, recipe="adam")
    assert "folders adam/* are read as steps" in doubts(*numbered)[0]
    assert doubts(*((f"adam/s{n}", "adam/s*", n) for n in (42, 43))) == []
