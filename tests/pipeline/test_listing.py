"""What the views and the comparisons make of the names that real jobs give."""

import shutil
from dataclasses import replace

import pytest

import ray_eval
from ray_eval.analysis.boards import boards_of
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from tests.support import tiny
from tests.support.corpora import letters, write_jsonl


def view(job, name, *columns):
    return getattr(ray_eval.open(job["out"]), name).select(columns).collect().rows()


def test_neither_a_trial_nor_a_namesake_takes_a_results_place(job, tmp_path):
    (corpus,) = job["corpora"]
    (tmp_path / "other").mkdir()
    namesake = write_jsonl(tmp_path / "other" / corpus.name, ["other text"])
    corpora = [corpus, {"source": corpus, "max_documents": 2}, namesake]
    ids = [ray_eval.run(job | {"corpora": [one]})["evaluation_id"][0] for one in corpora]
    expected = sorted((key, False) for key in ids)
    for name in "latest", "leaderboard":
        assert sorted(view(job, name, "evaluation_id", "is_earlier_text")) == expected
    *_, last = boards_of(indexed_results(open_store(str(job["out"]))))
    assert last.best.max_documents == 2


def test_a_copy_keeps_its_result_when_the_original_is_edited(job, tmp_path):
    (corpus,) = job["corpora"]
    (tmp_path / "copy").mkdir()
    copy = shutil.copy(corpus, tmp_path / "copy")
    ray_eval.run(job)
    write_jsonl(corpus, ["edited text"])
    ray_eval.run(job)
    ray_eval.run(job | {"corpora": [copy]})
    expected = [(str(corpus), False), (str(copy), False)]
    assert view(job, "latest", "corpus_source", "is_earlier_text") == expected


def test_models_share_a_board_once_a_job_asks_for_no_context(job, tmp_path):
    models = {
        limit: tiny.save(tmp_path / f"to-{limit}", "llama", max_position_embeddings=limit)
        for limit in (16, 32)
    }
    asked = [
        ray_eval.run(job | {"models": model, "protocols": {"context": limit}})
        for limit, model in models.items()
    ]
    assert view(job, "leaderboard", "board") == [(1,), (2,)]

    rows = ray_eval.run(job | {"models": list(models.values())})
    kept = "evaluation_id", "context", "nll", "created_at"
    assert rows.select(kept).rows() == [one.select(kept).row(0) for one in asked]
    assert view(job, "leaderboard", "board") == [(1,), (1,)]

    ray_eval.run(job | {"models": models[16], "protocols": {"context": 16}}, rescore=True)
    assert view(job, "leaderboard", "board") == [(1,), (1,)]


@pytest.fixture
def checkpoints(job, tmp_path):
    """The second is far worse than the first, which guesses almost uniformly."""
    job["corpora"] = [write_jsonl(tmp_path / "val.jsonl", [letters(30, n) for n in range(20)])]
    return [
        tiny.save(tmp_path / f"run/checkpoint-{step}", "llama", initializer_range=spread)
        for step, spread in ((900, 0.01), (1000, 1.0))
    ]


def regressions(job):
    rows = view(job, "changes", "model", "reference", "is_regression")
    return {(model, reference) for model, reference, is_regression in rows if is_regression}


def test_listed_checkpoints_are_the_series_of_their_glob(job, checkpoints, tmp_path):
    rows = ray_eval.run(job | {"models": checkpoints})
    series = f"{tmp_path}/run/checkpoint-*"
    assert rows.select("series", "step").rows() == [(series, 900), (series, 1000)]
    assert regressions(job) == {(str(checkpoints[1]), str(checkpoints[0]))}
    assert ray_eval.run(job | {"models": series}).sort("step").equals(rows)


@pytest.mark.parametrize("was_labelled", [True, False])
def test_they_are_compared_when_they_arrive_one_a_night(job, checkpoints, was_labelled):
    (key,) = ray_eval.run(job | {"models": checkpoints[0]})["evaluation_id"]
    if not was_labelled:  # as format 2 left it
        store = open_store(str(job["out"]), writes=True)
        store.relabel(replace(store.result(key), series=None, step=None))
    shutil.rmtree(checkpoints[0])
    ray_eval.run(job | {"models": checkpoints[1]})
    assert regressions(job) == {(str(checkpoints[1]), str(checkpoints[0]))}


def test_listing_a_checkpoint_leaves_it_in_the_series_that_it_was_given(job, checkpoints):
    ray_eval.run(job | {"models": {"source": checkpoints[0], "series": "mine", "tags": ["a"]}})
    rows = ray_eval.run(job | {"models": checkpoints[0]})
    assert rows.select("series", "step", "tags").rows() == [("mine", 900, ["a"])]
