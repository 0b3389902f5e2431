import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from pyarrow import fs

import ray_eval
from ray_eval.models.cache import CheckpointCache
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store
from tests.executors.conftest import TEXTS, check_sums
from tests.executors.ray.cluster.conftest import start
from tests.executors.ray.cluster.test_scheduling import fleet
from tests.support import reference, s3, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.finding import find_checkpoint
from tests.support.processes import wait_until
from tests.support.sampled import records


# A listing comes in pages of 1,000 objects.
@pytest.mark.parametrize("files", [10, pytest.param(1010, marks=pytest.mark.long)])
def test_corpus_checkpoint_and_store_all_in_a_bucket(job, bucket, llama, tmp_path, capsys, files):
    (folder := tmp_path / "many").mkdir()
    texts = [letters(5, seed) for seed in range(files)]
    for number, text in enumerate(texts[:-1]):
        write_jsonl(folder / f"{number:04} é.jsonl", [text])
    pl.DataFrame({"text": texts[-1:]}).write_parquet(folder / "last.parquet")
    job |= {
        "models": [bucket.upload(llama, f"llama-{files}")],
        "corpora": [bucket.upload(folder, f"many-{files}")],
        "out": f"s3://bucket/all-{files}",
    }

    results = ray_eval.run(job | {"workers": 1})
    expected = reference.evaluate(llama, "sliding", texts, tiny.LIMIT)
    documents = ray_eval.open(job["out"]).documents.collect()
    assert documents["nll"].to_list() == pytest.approx(
        [sum(expected[at : at + 5]) for at in range(0, 5 * files, 5)], abs=1e-3
    )

    options = {name.lower(): value for name, value in bucket.environment.items()} | {
        "aws_allow_http": "true"
    }
    assert pl.read_parquet(f"{job['out']}/results/**/*.parquet", storage_options=options).equals(
        results
    )
    listing = bucket.files.get_file_info(fs.FileSelector(f"bucket/all-{files}", recursive=True))
    assert len([file for file in listing if file.is_file and results[0, 0] in file.path]) == 6 + 3
    assert ray_eval.open(job["out"]).leaderboard.collect()["bpb"].equals(results["bpb"])
    assert s3.SECRET not in capsys.readouterr().err + str(results.row(0))

    assert ray_eval.run(job).equals(results)
    bucket.upload(fleet(tmp_path, 2)[1], f"llama-{files}")
    (planned,) = dry_run(ray_eval.Job(**job))
    assert planned["tokens_to_score"] == 5 * files


@pytest.mark.long
def test_a_sample_the_whole_and_forgetting_in_a_bucket(job, script, bucket, tmp_path):
    texts = [record["text"] for record in records(1500)]
    corpus = {"source": write_jsonl(tmp_path / "c.jsonl", texts)}
    job |= {"corpora": corpus, "out": "s3://bucket/sampled"}
    (share,) = ray_eval.run(job | {"corpora": corpus | {"precision": 0.5}})["share_scored"]
    check_sums(job["out"], whole := ray_eval.run(job), texts)
    scored = ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"]
    assert scored[0] == round(share * whole["tokens"][0]) < scored.sum() <= whole["tokens"][0]
    assert dry_run(ray_eval.Job(**job | {"protocols": "chunked"}))[0]["workers"] is None
    forget(open_store(job["out"]), whole["model"][0], dry_run=False)
    listing = bucket.files.get_file_info(fs.FileSelector("bucket/sampled", recursive=True))
    assert not [file for file in listing if file.is_file and whole[0, 0] in file.path]


@pytest.mark.long
def test_a_bucket_that_goes_away_for_a_while_loses_nothing(job, script, bucket, gpt2):
    weights = find_checkpoint(ray_eval.Model(source=bucket.upload(gpt2, "gpt2"))).weights
    script.cues, job["out"] = {5: "hold"}, "s3://bucket/outage"
    running = start(job | {"workers": 1})
    script.wait_for_hold()
    bucket.stop()
    script.release()
    with ThreadPoolExecutor() as pool:
        download = pool.submit(CheckpointCache(1, patience=120).prefetch, weights)
        time.sleep(5)
        bucket.start()
        download.result()
    check_sums(job["out"], running.result(300))
    assert script.scored_again() == 0


@pytest.mark.long
def test_the_next_checkpoint_is_downloaded_ahead_of_its_turn(
    job, script, bucket, cluster, tmp_path
):
    models = fleet(tmp_path, 2)
    job["models"] = [bucket.upload(model, f"ahead/{model.name}") for model in models]
    script.cues = {0: "hold"}
    running = start(job | {"workers": 1})
    cache = cluster.folder / script.wait_for_hold()["node"] / "ray-eval" / "checkpoints"
    second = (models[1] / "model.safetensors").read_bytes()

    def copies():
        whole = (copy / "model.safetensors" for copy in cache.iterdir() if not copy.suffix)
        return [file for file in whole if file.exists() and file.read_bytes() == second]

    (weights,) = wait_until(copies)
    downloaded = weights.stat().st_mtime_ns
    script.release()
    check_sums(job["out"], running.result(300), TEXTS)
    assert script.events("load")[1]["model"] == str(weights.parent)
    assert weights.stat().st_mtime_ns == downloaded


def test_mistrals_own_config_comes_along_with_its_weights(bucket, tmp_path):
    folder = tiny.save(tmp_path / "mistral", "mistral")
    for name in "params.json", "consolidated.safetensors":
        (folder / name).write_text("{}")
    weights = find_checkpoint(ray_eval.Model(source=bucket.upload(folder, "mistral"))).weights
    with CheckpointCache(1).hold(weights) as (copy, _):
        assert Path(copy, "params.json").read_text() == "{}"


def test_a_nodes_cache_downloads_once_and_stays_bounded(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    urls = [bucket.upload(model, f"cached/{model.name}") for model in fleet(tmp_path, 3)]
    a, b, c = (find_checkpoint(ray_eval.Model(source=url)).weights for url in urls)
    size = sum(size for _, size in a.sizes)
    copy_files, downloads = fs.copy_files, []
    monkeypatch.setattr(
        fs, "copy_files", lambda *a, **k: downloads.append(a[0]) or copy_files(*a, **k)
    )

    def fetch(source, limit=2 * size):
        with CheckpointCache(limit / 1e9).hold(source) as (folder, _):
            return Path(folder)

    with ThreadPoolExecutor(4) as pool:
        (of_a,) = set(pool.map(fetch, [a] * 4))
    assert len(downloads) == len(a.sizes)
    assert (of_a / "model.safetensors").read_bytes() == (
        tmp_path / "m0/model.safetensors"
    ).read_bytes()

    with CheckpointCache(1).hold(a):  # the oldest, but in use
        of_b, of_c = fetch(b), fetch(c)
    assert [copy.exists() for copy in (of_a, of_b, of_c)] == [True, False, True]
    fetch(b)
    assert [copy.exists() for copy in (of_a, of_b, of_c)] == [False, True, True]
    with pytest.raises(ray_eval.EvaluationError, match="Raise checkpoint_cache_gb"):
        fetch(a, size - 1)


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize(
    "change", [{"corpora": "s3://bucket/absent.jsonl"}, {"models": "s3://bucket/absent"}]
)
def test_what_is_not_in_the_bucket_is_refused(job, change):
    with pytest.raises(ray_eval.InputError, match="s3://bucket/absent"):
        ray_eval.run(job | change)
