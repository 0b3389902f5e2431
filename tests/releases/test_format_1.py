"""What becomes of a store of format 1, all of whose results are outdated."""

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
from ray_eval.store.forgetting import forget
from ray_eval.store.store import Store


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(Path(__file__).parent / "3a555a6/faults.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def results_in(folder):
    """As plain polars reads them, which takes one schema."""
    return pl.read_parquet(folder / "out/results/**/*.parquet")


def test_all_its_results_are_outdated_with_or_without_a_migration(folder):
    read = ray_eval.open(folder / "out").results.collect()
    assert set(read["format"]) == {1}
    assert read["outdated"].null_count() == 0
    opening.open_store(str(folder / "out"), writes=True)
    assert results_in(folder)["outdated"].equals(read["outdated"])


def test_none_stands_in_for_a_jobs_result_and_the_old_rows_stay(folder):
    before = ray_eval.open(folder / "out").results.collect()
    new = ray_eval.run(folder / "corpora.yaml")
    assert set(new.select("format", "outdated").rows()) == {(7, None)}
    assert not set(new["evaluation_id"]) & set(before["evaluation_id"])
    after = results_in(folder)
    assert len(after) == len(before) + len(new)
    kept = "evaluation_id", "model", "corpus", "nll", "created_at", "outdated"
    assert set(before.select(kept).rows()) < set(after.select(kept).rows())

    tables = ray_eval.open(folder / "out")
    latest = tables.latest.collect().join(new, ["model", "corpus"], "semi")
    assert set(latest["evaluation_id"]) == set(new["evaluation_id"])
    assert tables.changes.collect().join(new, "evaluation_id", "semi").is_empty()
    assert ray_eval.gate(folder / "gate.yaml")["tokens"].to_list() == [len("four")]

    # The new results answer from now on, even once the old are forgotten.
    assert ray_eval.run(folder / "corpora.yaml").equals(new)
    for key in set(before["evaluation_id"]):
        forget(opening.open_store(str(folder / "out")), key, dry_run=False)
    assert ray_eval.run(folder / "corpora.yaml").equals(new)


def test_a_model_that_can_no_longer_be_scored_keeps_its_labelled_result(folder):
    with pytest.raises(ray_eval.EvaluationError, match=r"^scaled on .* does not use 7 weights"):
        ray_eval.run(folder / "models.yaml")
    ray_eval.run(folder / "dynamic.yaml")
    latest = ray_eval.open(folder / "out").latest.filter(corpus="text.jsonl").collect()
    assert latest.drop_nulls("outdated")["model"].to_list() == ["scaled"]
    counts = latest["model", "bytes_lost", "bytes_changed"].rows()
    counted = {model: rest for model, *rest in counts}
    assert [counted[name] for name in ("sound", "composing", "lossy")] == [[0, 0], [0, 27], [18, 0]]


def test_a_plan_counts_them_as_missing_and_changes_nothing(folder):
    before = results_in(folder)
    planned = dry_run(read_job(folder / "corpora.yaml"))
    assert [row["tokens_to_score"] for row in planned] == [row["tokens"] for row in planned]
    assert json.loads((folder / "out/store.json").read_bytes()) == {"format": 1}
    assert results_in(folder).equals(before)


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
    assert json.loads((folder / "out/store.json").read_bytes()) == {"format": 7}
    assert before["bpb_low"].min() < 0
    floored = before.with_columns(pl.col("ppl_low").clip(1), pl.col("bpb_low").clip(0))
    assert results_in(folder).select(before.columns).equals(floored)
