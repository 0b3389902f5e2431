"""On the real vLLM. Each engine takes a while to start, so each test asks much of one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.executors.sizing import device_here
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.steps import workloads
from ray_eval.steps.engine_choice import choose_from_memory
from tests.conftest import needs_vllm
from tests.pipeline.conftest import TEXTS
from tests.support import quantize, reference, tiny, two_models
from tests.support.corpora import letters, write_jsonl
from tests.support.faults import Script
from tests.support.finding import expand

pytestmark = needs_vllm


@pytest.fixture
def job(job):
    return job | {"engine": "auto", "device": "auto", "dtype": "float32", "keep_tokens": True}


def token_losses(job, row):
    tokens = ray_eval.open(job["out"]).tokens.filter(evaluation_id=row["evaluation_id"])
    return tokens.collect()["nll"].to_list()


@pytest.mark.parametrize(
    ("checkpoints", "other_shapes"), [(2, 0), pytest.param(5, 1, marks=pytest.mark.long)]
)
def test_full_length_windows_under_every_protocol_and_one_engine_for_all_checkpoints(
    job, tmp_path, llama, monkeypatch, checkpoints, other_shapes
):
    monkeypatch.setattr(workloads, "load_engine", script := Script(tmp_path / "log", is_real=True))
    steps = [tiny.save(tmp_path / f"step-{n}", "gpt2", seed=n) for n in range(checkpoints)]
    job |= {"models": [llama] * other_shapes + steps, "protocols": reference.PROTOCOLS}
    script.seconds = 0
    results = ray_eval.run(job | {"workers": 1})
    assert results["engine"].to_list() == ["vllm"] * 9 * len(job["models"])
    assert len({load["pid"] for load in script.events("load")}) == 1 + other_shapes
    for row in results.iter_rows(named=True):
        expected = reference.evaluate(row["model"], row["protocol"], TEXTS, tiny.LIMIT)
        assert token_losses(job, row) == pytest.approx(expected, abs=1e-3)
        assert row["nll"] == pytest.approx(sum(expected), rel=1e-4)
        plain = AutoModelForCausalLM.from_pretrained(row["model"])
        assert row["parameters"] == plain.num_parameters()

    described = ray_eval.Job(**job)
    without_ray = choose_from_memory(expand(described)[0], device_here(described))
    assert [evaluation.id for evaluation in without_ray] == results["evaluation_id"].to_list()


@pytest.mark.long
def test_a_large_vocabulary_and_a_long_window_finish_on_default_settings(job, tmp_path):
    folder = tiny.save(tmp_path / "wide", "llama", vocab_size=150_000, max_position_embeddings=8192)
    write_jsonl(job["corpora"][0], [letters(8191)])
    job["models"] = [{"source": folder, "engine": engine} for engine in ("vllm", "torch")]
    on_vllm, on_torch = ray_eval.run(job | {"protocols": [{"context": 8192}]}).iter_rows(named=True)
    assert (on_vllm["windows"], on_vllm["tokens"]) == (1, 8191)
    assert on_vllm["nll"] == pytest.approx(on_torch["nll"], rel=1e-4)


@pytest.mark.long
def test_four_bit_weights_are_gated_on_vllm_where_it_has_the_kernels(job, tmp_path):
    base, quantized = quantize.original_and_quantized(tmp_path, "W4A16")
    write_jsonl(job["corpora"][0], texts := [letters(length) for length in range(200, 210)])
    job |= {"gate": {"reference": {"source": base, "engine": "torch"}}, "models": [quantized]}
    (row,) = ray_eval.gate(job | {"dtype": "auto"}).iter_rows(named=True)
    has_kernels = torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX2"
    assert row["engine"] == ("vllm" if has_kernels else "torch")
    assert row["quantization"] == "compressed-tensors"
    expected = two_models.token_rows(
        *map(AutoModelForCausalLM.from_pretrained, (base, quantized)),
        texts,
        tiny.byte_tokenizer("eos"),
    )
    # vLLM's 4-bit kernels compute in bfloat16, and the plain loop in float32.
    assert row["kld"] == pytest.approx(expected["kld"].mean(), rel=0.02)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU build lacks small heads")
@pytest.mark.long
def test_auto_takes_torch_where_vllm_cannot_serve_and_says_why(job, tmp_path, capsys):
    narrow = tiny.save(tmp_path / "narrow", "llama", head_dim=8)
    (row,) = dry_run(ray_eval.Job(**job | {"models": [narrow]}))
    assert row["engine"] == "torch"
    assert "no attention heads of size 8" in capsys.readouterr().err


@pytest.mark.long
def test_a_mistyped_engine_option_is_refused(job, llama):
    job["models"] = [{"source": llama, "engine_options": {"kv_cache_dtpye": "fp8"}}]
    with pytest.raises(ray_eval.InputError, match="Did you mean 'kv_cache_dtype'"):
        ray_eval.run(job)
