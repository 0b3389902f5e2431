"""On the real vLLM. Each engine takes a while to start, so each test asks much of one."""

import json
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval import choosing, pipeline
from ray_eval.cluster import scheduler
from ray_eval.evaluation import expand
from tests.conftest import REPOSITORY, needs_vllm
from tests.pipeline.conftest import TEXTS
from tests.support import reference, tiny, two_models
from tests.support.corpora import letters, write_jsonl
from tests.support.faults import Script

pytestmark = needs_vllm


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


def test_five_checkpoints_cost_one_engine_start(job, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "load_engine", script := Script(tmp_path / "log", is_real=True))
    job["models"] = [tiny.save(tmp_path / f"step-{n}", "gpt2", seed=n) for n in range(5)]
    results = ray_eval.run(job | {"workers": 1})
    assert results["engine"].to_list() == ["vllm"] * 5
    assert len({load["pid"] for load in script.events("load")}) == 1
    for row in results.iter_rows(named=True):
        expected = reference.evaluate(row["model"], "sliding", TEXTS, tiny.LIMIT)
        assert token_losses(job, row) == pytest.approx(expected, abs=1e-3)

    described = ray_eval.Job(**job)
    without_ray = choosing.settle_without_ray(described, expand(described))
    assert [evaluation.id for evaluation in without_ray] == results["evaluation_id"].to_list()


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


def test_a_real_quantizers_checkpoint_is_gated_on_vllm(job, tmp_path):
    base = tiny.save(
        tmp_path / "base",
        "llama",
        hidden_size=128,
        intermediate_size=128,
        head_dim=64,
        initializer_range=0.1,
    )
    tools = REPOSITORY / ".tools/quantizer/bin/python", REPOSITORY / "tests/support/quantize.py"
    subprocess.run([*tools, base, quantized := tmp_path / "w4a16"], check=True, cwd=tmp_path)
    (tokenizer := tiny.byte_tokenizer("eos")).save_pretrained(quantized)
    write_jsonl(job["corpora"][0], texts := [letters(length) for length in range(200, 210)])
    job |= {"gate": {"reference": {"source": base, "engine": "torch"}}, "models": [quantized]}
    (row,) = ray_eval.gate(job | {"dtype": "auto"}).iter_rows(named=True)
    assert (row["engine"], row["quantization"], row["notes"]) == ("vllm", "compressed-tensors", [])
    expected = two_models.token_rows(
        *map(AutoModelForCausalLM.from_pretrained, (base, quantized)), texts, tokenizer
    )
    # vLLM's 4-bit kernels compute in bfloat16, and the plain loop in float32.
    assert row["kld"] == pytest.approx(expected["kld"].mean(), rel=0.02)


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
