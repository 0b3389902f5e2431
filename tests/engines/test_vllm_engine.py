"""The real vLLM, in one process apart, since importing it changes torch and the environment."""

import gc
import json
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from ray_eval.engines.vllm import settings as vllm_settings
from tests.conftest import REPOSITORY, needs_vllm
from tests.support import flawed, quantize, reference, tiny, two_models
from tests.support.architectures import ARCHITECTURES, losses_of, random_windows
from tests.support.confidence import check_confidence
from tests.support.corpora import letters
from tests.support.on_vllm import DEVICE, gate_rows, model_of, score_each, spec_of

pytestmark = needs_vllm


@pytest.mark.parametrize(
    "architecture", sorted(ARCHITECTURES.keys() - {"phi3", "mixtral", "mamba"})
)
def test_fresh_and_swapped_weights_match_the_ordinary_forward_pass(apart, tmp_path, architecture):
    settings, windows = ARCHITECTURES[architecture], random_windows()
    models = [tiny.model(architecture, seed, **settings) for seed in (0, 1)]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    specs = [spec_of(tmp_path / number, max_num_batched_tokens=24) for number in "010"]
    first, second, first_again = apart(score_each, specs, windows)
    for model, (losses, method) in zip(models, (first, second), strict=True):
        assert method == "tiled head"
        assert losses == pytest.approx(reference.losses(model, windows), rel=1e-4, abs=1e-3)
    assert np.array_equal(first[0], first_again[0])


def on_torch_beside_vllm(folder, windows):
    """With a model from before vLLM's start, and with one that loads while it runs."""
    own = AutoModelForCausalLM.from_pretrained(folder)
    with closing(load_engine(spec_of(folder))):
        engine = load_engine(EngineSpec("torch", str(folder), "float32", "cpu", tiny.LIMIT + 1))
        return reference.losses(own, windows), losses_of(engine, windows)


def test_a_model_that_vllm_runs_on_transformers_code_still_runs_without_it(apart, tmp_path):
    model, windows = tiny.model("gpt_neox"), random_windows()
    model.save_pretrained(tmp_path)
    for losses in apart(on_torch_beside_vllm, tmp_path, windows):
        assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)


@pytest.mark.parametrize("architecture", ["mixtral", "mamba"])
@pytest.mark.long
def test_experts_and_state_spaces_are_right_and_never_swapped(apart, tmp_path, architecture):
    model, windows = tiny.model(architecture, **ARCHITECTURES[architecture]), random_windows()
    model.save_pretrained(tmp_path)
    if (architecture, DEVICE) == ("mamba", "cpu"):
        with pytest.raises(RuntimeError, match="lacks kernels for state-space models"):
            apart(vllm_settings.check_servable, spec_of(tmp_path))
    else:
        ((losses, _),) = apart(score_each, [spec_of(tmp_path)] * 2, windows)
        assert losses == pytest.approx(reference.losses(model, windows), rel=1e-4, abs=1e-3)


def test_windows_score_alike_with_shared_beginnings_in_any_order_and_chunk(apart, tmp_path):
    capped = {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 2.0}
    model = tiny.model("gemma2", max_position_embeddings=512, **capped)
    model.save_pretrained(tmp_path)
    (start, _), (one, _), (other, _) = random_windows([300, 20, 30])
    windows = [(start + one, 319), (start + other, 329)]
    for order, chunk in (windows, 48), (windows[::-1], 1024):
        spec = spec_of(tmp_path, 512, max_num_batched_tokens=chunk)
        ((losses, _),) = apart(score_each, [spec], order)
        assert losses == pytest.approx(reference.losses(model, order), abs=1e-3)


def test_kld_against_a_reference_on_vllm_matches_a_plain_loop(apart, tmp_path):
    texts, settings = [letters(n) for n in range(30, 70, 4)], ARCHITECTURES["gemma2"]
    p, q = tiny.model("gemma2", **settings), two_models.nudged(tiny.model("gemma2", **settings))
    for name, model in ("p", p), ("q", q):
        model.save_pretrained(tmp_path / name)
        tiny.byte_tokenizer("eos").save_pretrained(tmp_path / name)
    models = [model_of(tmp_path / "p"), model_of(tmp_path / "q"), model_of(tmp_path / "q", "torch")]
    itself, *others = apart(gate_rows, tmp_path, texts, models[0], models)
    assert (itself["ppl_ratio"], itself["kld"]) == (1, pytest.approx(0, abs=1e-6))
    for row in others:
        two_models.check_means(row, two_models.token_rows(p, q, texts, tiny.byte_tokenizer("eos")))


def confidence_on_vllm(folder, work):
    gc.collect()
    check_confidence(folder, work, engine="vllm", engine_options=spec_of(folder).options)


def test_confidence_on_vllm_matches_whole_distributions(apart, tmp_path, llama):
    apart(confidence_on_vllm, llama, tmp_path)


@pytest.mark.long
def test_a_real_quantizers_checkpoint_against_a_plain_loop(apart, tmp_path):
    both = quantize.original_and_quantized(tmp_path, "FP8_DYNAMIC")
    texts, tokenizer = [letters(length) for length in range(200, 210)], tiny.byte_tokenizer("eos")
    (row,) = apart(gate_rows, tmp_path, texts, model_of(both[0], "torch"), [model_of(both[1])])
    models = map(AutoModelForCausalLM.from_pretrained, both)
    expected = two_models.token_rows(*models, texts, tokenizer)
    assert row["kld"] == pytest.approx(expected["kld"].mean(), rel=0.02)


@pytest.mark.long
def test_the_engines_agree_on_a_real_model(apart):
    name, lines = "distilbert/distilgpt2", (REPOSITORY / "jobs/sample.jsonl").read_bytes()
    texts = [json.loads(line)["text"] for line in lines.splitlines()[:12]]
    windows = reference.windows("packed", texts, AutoTokenizer.from_pretrained(name), 1024)
    expected = sum(reference.losses(AutoModelForCausalLM.from_pretrained(name), windows))
    for spec in spec_of(name, 1024, 50257), EngineSpec("torch", name, "float32", DEVICE, 1024):
        ((losses, _),) = apart(score_each, [spec], windows)
        assert losses.sum() == pytest.approx(expected, rel=1e-4)


def rewrite_weights(folder, change):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")
    return folder


def without(folder, weight):
    folder = tiny.save(folder, "llama")
    return spec_of(rewrite_weights(folder, lambda w: {k: w[k] for k in w.keys() - {weight}}))


def test_weights_that_are_missing_are_neither_made_up_nor_left_from_before(apart, tmp_path, llama):
    # vLLM joins this matrix to two others, and so takes the layer for loaded.
    no_keys = without(tmp_path / "keys", "model.layers.0.self_attn.k_proj.weight")
    for specs in [no_keys], [spec_of(llama), no_keys]:
        assert np.isnan(apart(score_each, specs, random_windows([9]))[-1][0]).all()
    no_norm = without(tmp_path / "norm", "model.norm.weight")
    with pytest.raises(ValueError, match=r"lack 1 weights, such as model\.norm\.weight"):
        apart(score_each, [spec_of(llama), no_norm], random_windows())


def test_a_head_of_its_own_is_not_swapped_into_a_tied_model(apart, tmp_path):
    tied, untied = (tiny.save(tmp_path / n, "llama", tie_word_embeddings=True) for n in "ab")
    rewrite_weights(untied, lambda weights: weights | {"lm_head.weight": torch.ones(258, 64)})
    with pytest.raises(ValueError, match="head may differ from the embeddings"):
        apart(score_each, [spec_of(tied), spec_of(untied)], random_windows())


def score_with_clamped_logits(spec, windows):
    """Also gives the most rows of logits that vLLM made at once."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ordinary, rows = LlamaForCausalLM.compute_logits, []

    def clamped(self, hidden):
        rows.append(len(hidden))
        return ordinary(self, hidden).clamp(-60, 60)

    with patch.object(LlamaForCausalLM, "compute_logits", clamped):
        return *score_each([spec], windows)[0], max(rows)


def test_a_head_with_an_unknown_twist_takes_prompt_logprobs_in_small_chunks(apart, tmp_path):
    model = tiny.model("llama", max_position_embeddings=600)
    model.save_pretrained(tmp_path)
    windows, spec = random_windows([2, 30, 601]), spec_of(tmp_path, 601, vocabulary=2**20)
    losses, method, rows = apart(score_with_clamped_logits, spec, windows)
    assert (method, rows) == ("prompt log-probs", 256)
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-3)


def widest_error_of_logits(spec, windows):
    """Between vLLM's own prompt log-probs and the tiled head, on the same hidden states."""
    with patch("ray_eval.engines.vllm.worker.separate_head", return_value=None):
        ((own, method),) = score_each([spec], windows)
    assert method == "prompt log-probs"
    return abs(own - score_each([spec], windows)[0][0]).max()


def test_prompt_logprobs_come_from_float32_logits_too(apart, tmp_path):
    spec = replace(spec_of(tiny.save(tmp_path, "llama")), dtype="bfloat16")
    assert apart(widest_error_of_logits, spec, random_windows()) < 1e-5


def test_windows_that_vllm_interleaves_take_prompt_logprobs(apart, tmp_path):
    model, windows = tiny.model("llama"), random_windows()
    model.save_pretrained(tmp_path)
    spec = spec_of(tmp_path, long_prefill_token_threshold=20)
    ((losses, method),) = apart(score_each, [spec], windows)
    assert method == "prompt log-probs"
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-3)


@pytest.mark.long
def test_weights_that_go_unused_are_refused_fresh_or_swapped(apart, tmp_path, llama):
    bias = {"model.layers.0.mlp.down_proj.bias": torch.ones(64)}
    for folder, message in (
        (flawed.with_fp8_scales(tiny.save(tmp_path / "a", "llama")), "quantization_config"),
        (flawed.with_config(tiny.save(tmp_path / "b", "llama"), num_hidden_layers=1), r"layers\.1"),
        (flawed.add_weights(tiny.save(tmp_path / "c", "llama"), **bias), r"down_proj\.bias"),
    ):
        for specs in [spec_of(folder)], [spec_of(llama), spec_of(folder)]:
            with pytest.raises((ValueError, KeyError), match=message):
                apart(score_each, specs, random_windows([9]))
