"""Outdated results are labelled, give way to current ones, and judge no other."""

import numpy as np
import pytest

import ray_eval
from ray_eval.analysis.regressions import ChangeFinder
from ray_eval.analysis.reviews import changes_in
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from tests.support.pages import said, written
from tests.support.stored import add_result

OUTDATED = {"format": 1}


def add(out, model, level, **columns):
    losses = np.random.default_rng(round(level * 1000)).normal(level, 1e-3, 20)
    return Result.from_row(add_result(out, model, losses, **{"revision": model} | columns))


def changes_of(out, result, baseline=None):
    store = open_store(str(out))
    return changes_in(
        ChangeFinder(store, indexed_results(store)).review([result], [baseline], 0.01)
    )


@pytest.fixture
def ids(tmp_path):
    """`a` was scored again, on another engine, and `b` was not. The old rows are listed last."""
    return [
        add(tmp_path, "a", 3, engine="vllm").evaluation_id,
        add(tmp_path, "a", 1, **OUTDATED).evaluation_id,
        add(tmp_path, "b", 2, **OUTDATED).evaluation_id,
    ]


def test_views_and_compare_prefer_the_current_result(tmp_path, ids):
    current, old, only = ids
    tables = ray_eval.open(tmp_path)
    assert tables.leaderboard.collect()["evaluation_id", "rank"].rows() == [(only, 1), (current, 2)]
    assert set(tables.latest.collect()["evaluation_id"]) == {current, only}
    assert set(tables.history.collect()["evaluation_id"]) == set(ids)

    (row,) = ray_eval.compare("a", "b", tmp_path).to_dicts()
    assert (row["reference_id"], row["evaluation_id"]) == (current, only)
    (note,) = row["notes"]
    assert note.startswith("The result of b is outdated: format 1")
    assert ray_eval.compare(old, "b", tmp_path)["reference_id"].to_list() == [old]


def test_they_are_labelled_in_the_terminal_and_on_the_page(page, tmp_path, ids):
    shown = said(tmp_path, "show")
    assert shown.startswith("On c, b (outdated) is best")
    assert f"a {ids[0][:6]}" in shown
    assert f"a (outdated) {ids[1][:6]}" in shown
    assert shown.count("Some results are outdated: format 1") == 1

    page.open(written(tmp_path))
    assert [cells[1] for cells in page.rows("#leaderboard")] == ["b\noutdated", "a"]
    page.open(tmp_path / "report.html", view="model", result=ids[1])
    assert "this result is outdated: format 1" in page.text(".warning")


def test_a_result_is_no_regression_from_its_own_outdated_predecessor(tmp_path):
    old = add(tmp_path, "m", 2, **OUTDATED)
    assert changes_of(tmp_path, add(tmp_path, "m", 3), baseline=old.evaluation_id) == []


def test_a_step_is_not_judged_by_an_outdated_one_and_the_next_is_judged_by_it(tmp_path):
    def verdict_on(step, level, **columns):
        result = add(tmp_path, f"s-{step}", level, series="s", step=step, **columns)
        store = open_store(str(tmp_path))
        finder = ChangeFinder(store, indexed_results(store))
        (review,) = finder.review([result], [None], 0.01)
        return finder.verdict(review, True)

    verdict_on(1, 2, **OUTDATED)
    second = verdict_on(2, 3)
    assert second.name == "not compared"
    assert "The result of s-1 is outdated: format 1" in second.reason
    assert verdict_on(3, 2.9).name == "no worse"
    assert verdict_on(4, 3.1).name == "regressed"


def test_a_withdrawn_result_has_no_rank(tmp_path):
    add(tmp_path, "a", 1, withdrawn="its corpus was misread", **OUTDATED)
    add(tmp_path, "b", 2, **OUTDATED)
    ranks = ray_eval.open(tmp_path).leaderboard.collect()["model", "rank"].rows()
    assert ranks == [("b", 1), ("a", None)]
