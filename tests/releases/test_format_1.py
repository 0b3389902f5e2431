"""What becomes of a store of format 1, and of the results that were wrong in it."""

import json
import shutil
import tarfile
from pathlib import Path

import polars as pl
import pytest

import ray_eval
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import read_job
from ray_eval.store import opening
from ray_eval.store.store import Store


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(Path(__file__).parent / "3a555a6/faults.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def results_in(folder):
    """As plain polars reads them, which takes one schema."""
    return pl.read_parquet(folder / "out/results/**/*.parquet")


def scored_again(folder, before, *columns):
    after = ray_eval.open(folder / "out").latest.collect()
    return set(after.join(before, ["evaluation_id", "created_at"], "anti").select(columns).rows())


def test_wrong_models_results_are_scored_again_or_marked_and_no_other(folder):
    before = results_in(folder)
    with pytest.raises(ray_eval.EvaluationError, match=r"^scaled on .* does not use 7 weights"):
        ray_eval.run(folder / "models.yaml")
    ray_eval.run(folder / "dynamic.yaml")
    again = scored_again(folder, before, "model", "context")
    assert again == {("lossy", 32), ("dropout", 32), ("dynamic", 64)}

    after = results_in(folder).filter(corpus="text.jsonl")
    assert set(after["evaluation_id"]) == set(before.filter(corpus="text.jsonl")["evaluation_id"])
    counted = {model: rest for model, *rest in after["model", "bytes_lost", "bytes_changed"].rows()}
    assert [counted[name] for name in ("sound", "composing", "lossy")] == [[0, 0], [0, 27], [18, 0]]
    assert after.drop_nulls("withdrawn")["model"].to_list() == ["scaled"]
    board = ray_eval.open(folder / "out").leaderboard.collect()
    assert set(board.filter(pl.col("rank").is_null())["model"]) == {"lossy", "scaled"}


def test_misread_corpora_are_scored_again_and_so_are_their_gates(folder):
    before = results_in(folder)
    ray_eval.run(folder / "corpora.yaml")
    again = scored_again(folder, before, "corpus")
    assert again == {("weighted.jsonl",), ("tools.jsonl",), ("spaced.csv",)}
    assert ray_eval.open(folder / "out").comparisons.collect().is_empty()
    assert ray_eval.gate(folder / "gate.yaml")["tokens"].to_list() == [len("four")]


def test_a_plan_changes_no_result_and_a_rescoring_checks_too(folder):
    before = results_in(folder)
    planned = dry_run(read_job(folder / "corpora.yaml"))
    assert [row["tokens_to_score"] > 0 for row in planned] == [False, True, True, True]
    assert json.loads((folder / "out/store.json").read_bytes()) == {"format": 1}
    assert results_in(folder).equals(before)
    ray_eval.run(folder / "corpora.yaml", rescore=True)
    assert ray_eval.open(folder / "out").comparisons.collect().is_empty()


def test_a_migration_changes_only_impossible_bounds_and_may_be_cut_off(folder, monkeypatch):
    def write_three(store, *arguments):
        if len(written) == 3:
            raise KeyboardInterrupt
        written.append(write(store, *arguments))

    before, written, write = results_in(folder), [], Store.write
    shutil.rmtree(folder / "out/index")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write_three)
        with pytest.raises(KeyboardInterrupt):
            opening.open_store(str(folder / "out"), writes=True)
    assert len(ray_eval.open(folder / "out").results.collect()) == len(before)

    opening.open_store(str(folder / "out"), writes=True)
    assert json.loads((folder / "out/store.json").read_bytes()) == {"format": 3}
    assert before["bpb_low"].min() < 0
    floored = before.with_columns(pl.col("ppl_low").clip(1), pl.col("bpb_low").clip(0))
    assert results_in(folder).select(before.columns).equals(floored)
