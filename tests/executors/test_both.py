"""Both executors give the same ids and the same bits, on the real engine."""

import signal

import pytest
import ray
import torch

import ray_eval
from ray_eval.corpus import pieces, shards
from ray_eval.executors.ray import session
from ray_eval.steps import workloads
from ray_eval.store.schemas import (
    OF_EVERY_COMPARISON,
    OF_EVERY_SAMPLE,
    OF_EVERY_TASK,
    OF_LM_EVAL,
    TABLES,
)
from tests.executors.conftest import TEXTS
from tests.support import tasks, tiny, token_files
from tests.support.corpora import write_jsonl
from tests.support.faults import Script
from tests.support.sampled import records

OF_THE_RUN = "run_id", "created_at", "listed_at", "worker_seconds"


@pytest.fixture(scope="module")
def private_ray():
    handler = signal.getsignal(signal.SIGTERM)
    with session.connected(None):
        yield
    assert signal.getsignal(signal.SIGTERM) is handler


def check_alike(first, second, names):
    for name in names:
        one, other = (
            getattr(ray_eval.open(out), name).drop(OF_THE_RUN, strict=False).collect()
            for out in (first, second)
        )
        assert len(one)
        assert one.equals(other), name


@pytest.mark.long
@pytest.mark.usefixtures("private_ray")
def test_a_state_dict_on_token_ids(job, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    torch.save(tiny.model("llama", seed=1).state_dict(), tmp_path / "ckpt.pt")
    ids = token_files.megatron(tmp_path / "val.bin", [list(text.encode()) for text in TEXTS])
    job |= {"models": {"source": tmp_path / "ckpt.pt", "base": llama}, "threads": 1}
    job |= {"corpora": {"source": ids, "sample": 9}}
    for executor in "ray", "local":
        ray_eval.run(job | {"executor": executor, "out": tmp_path / executor})
    check_alike(tmp_path / "local", tmp_path / "ray", ["results", "documents"])


@pytest.mark.usefixtures("private_ray")
def test_every_table_of_a_run(job, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 400)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    job |= {"models": [*job["models"], gpt2], "protocols": ["sliding", "packed"], "threads": 1}
    job |= dict.fromkeys(["keep_tokens", "baselines", "confidence"], True)
    ray_eval.run(job | {"executor": "local", "out": tmp_path / "local"})
    ray_eval.run(job | {"executor": "ray", "workers": 2, "out": tmp_path / "ray"})
    check_alike(
        tmp_path / "local",
        tmp_path / "ray",
        TABLES.keys() - {*OF_EVERY_SAMPLE, *OF_EVERY_TASK, *OF_LM_EVAL},
    )


@pytest.mark.long
def test_every_table_of_a_task(job, tmp_path):
    job["corpora"] = write_jsonl(tmp_path / "quiz.jsonl", tasks.quiz(40))
    for executor in "local", "ray":
        ray_eval.run(job | {"executor": executor, "out": tmp_path / executor})
    check_alike(tmp_path / "local", tmp_path / "ray", ["results", *OF_EVERY_TASK])


@pytest.mark.usefixtures("private_ray")
@pytest.mark.long
def test_a_sample_in_rounds_and_a_gate_that_stops_early(job, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 4000)
    corpus = {"source": write_jsonl(tmp_path / "many.jsonl", records(1500)), "precision": 0.025}
    other = tiny.save(tmp_path / "other", "llama", tiny.byte_tokenizer("adds-bos"), seed=1)
    gate = {"models": other, "gate": {"reference": llama, "early_stop": True}}
    for executor, workers in ("local", 1), ("ray", 2):
        job |= {"executor": executor, "workers": workers, "threads": 1, "out": tmp_path / executor}
        assert 0.35 < ray_eval.run(job | {"corpora": corpus})["share_scored"][0] < 1
        job["workers"] = 1
        assert ray_eval.gate(job | gate | {"corpora": corpus["source"]})["share_scored"][0] < 0.35
    names = "results", "documents", "comparisons", *OF_EVERY_SAMPLE
    check_alike(tmp_path / "local", tmp_path / "ray", names)


@pytest.mark.usefixtures("private_ray")
def test_every_table_of_a_gate_whose_rounds_share_one_worker(job, llama, tmp_path, monkeypatch):
    other = tiny.save(tmp_path / "other", "llama", tiny.byte_tokenizer("adds-bos"), seed=1)
    job |= {"models": other, "gate": {"reference": llama}}
    ray_eval.gate(job | {"executor": "local", "out": tmp_path / "local"})
    monkeypatch.setattr(workloads, "load_engine", script := Script(tmp_path / "log", is_real=True))
    ray_eval.gate(job | {"executor": "ray", "out": tmp_path / "ray"})
    check_alike(
        tmp_path / "local", tmp_path / "ray", ["results", "comparisons", *OF_EVERY_COMPARISON]
    )
    first, second = script.events("load")
    assert first["pid"] == second["pid"]


@pytest.mark.usefixtures("private_ray")
def test_an_address_other_than_that_of_the_started_ray_is_refused(job, script):
    with pytest.raises(ray_eval.InputError, match="has already started Ray at"):
        ray_eval.run(job | {"address": "127.0.0.1:1"})
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    assert len(ray_eval.run(job | {"address": f"localhost:{port}"})) == 1
