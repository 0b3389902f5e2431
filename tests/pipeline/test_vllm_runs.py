"""On the real vLLM. Each engine takes a while to start, so each test asks much of one."""

import importlib.util
import json
import os

import pytest
import torch

import ray_eval
from ray_eval import pipeline
from tests.conftest import REPOSITORY
from tests.pipeline.conftest import TEXTS
from tests.support import reference, tiny
from tests.support.corpora import letters, write_jsonl

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm") and not os.environ.get("CI"),
    reason="vLLM is not installed; `make test` installs it",
)


@pytest.fixture
def job(job):
    return job | {"engine": "auto", "device": "auto", "dtype": "float32", "keep_tokens": True}


def token_losses(job, row):
    tokens = ray_eval.open(job["out"]).tokens.filter(evaluation_id=row["evaluation_id"])
    return tokens.collect()["nll"].to_list()


def test_full_length_windows_under_every_protocol(job, llama, gpt2):
    results = ray_eval.run(
        job | {"models": [llama, gpt2], "protocols": reference.PROTOCOLS, "workers": 2}
    )
    assert results["engine"].to_list() == ["vllm"] * 18
    for row in results.iter_rows(named=True):
        expected = reference.evaluate(row["model"], row["protocol"], TEXTS, tiny.LIMIT)
        assert token_losses(job, row) == pytest.approx(expected, abs=1e-3)
        assert row["nll"] == pytest.approx(sum(expected), rel=1e-4)


def test_shared_beginnings_and_small_prefill_chunks_change_nothing(job, tmp_path):
    capped = {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 2.0}
    folder = tiny.save(tmp_path / "gemma", "gemma2", max_position_embeddings=512, **capped)
    one, other = letters(300) + letters(20), letters(300) + letters(30)
    orders = {"forward": [one, other], "backward": [other, one]}
    job["corpora"] = [
        write_jsonl(tmp_path / f"{name}.jsonl", texts) for name, texts in orders.items()
    ]
    job["models"] = [{"source": folder, "engine_options": {"max_num_batched_tokens": 48}}]
    results = ray_eval.run(job | {"engine": "vllm"})
    for row, texts in zip(results.iter_rows(named=True), orders.values(), strict=True):
        expected = reference.evaluate(folder, "sliding", texts, 512)
        assert token_losses(job, row) == pytest.approx(expected, abs=1e-3)


def test_a_large_vocabulary_and_a_long_window_finish_on_default_settings(job, tmp_path):
    folder = tiny.save(tmp_path / "wide", "llama", vocab_size=150_000, max_position_embeddings=8192)
    write_jsonl(job["corpora"][0], [letters(8191)])
    job["models"] = [{"source": folder, "engine": engine} for engine in ("vllm", "torch")]
    on_vllm, on_torch = ray_eval.run(job | {"protocols": [{"context": 8192}]}).iter_rows(named=True)
    assert (on_vllm["windows"], on_vllm["tokens"]) == (1, 8191)
    assert on_vllm["nll"] == pytest.approx(on_torch["nll"], rel=1e-4)


def test_the_engines_agree_on_a_real_model(job):
    sample = REPOSITORY / "jobs" / "sample.jsonl"
    texts = [json.loads(line)["text"] for line in sample.read_text("utf-8").splitlines()][:12]
    job["corpora"] = [{"source": sample, "max_documents": 12}]
    job["models"] = [{"source": "distilbert/distilgpt2", "engine": e} for e in ("vllm", "torch")]
    results = ray_eval.run(job | {"protocols": ["packed"]})
    expected = sum(reference.evaluate("distilbert/distilgpt2", "packed", texts, 1024))
    assert results["engine"].to_list() == ["vllm", "torch"]
    assert results["nll"].to_list() == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU build lacks small heads")
def test_auto_takes_torch_where_vllm_cannot_serve_and_says_why(job, tmp_path, capsys):
    narrow = tiny.save(tmp_path / "narrow", "llama", head_dim=8)
    (row,) = pipeline.plan(ray_eval.Job(**job | {"models": [narrow]}))
    assert row["engine"] == "torch"
    assert "no attention heads of size 8" in capsys.readouterr().err


def test_a_mistyped_engine_option_is_refused(job, llama):
    job["models"] = [{"source": llama, "engine_options": {"kv_cache_dtpye": "fp8"}}]
    with pytest.raises(ray_eval.InputError, match="Did you mean 'kv_cache_dtype'"):
        ray_eval.run(job)
