"""Models that Transformers would run in silence, and get wrong."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from ray_eval.engines import catalog
from ray_eval.steps.engine_choice import choose_from_memory
from tests.support import flawed, reference, runs, tiny
from tests.support.corpora import letters
from tests.support.engines import uniform
from tests.support.finding import expand

TEXTS = [letters(length) for length in (100, 90, 70, 32, 31, 5)]


def losses(tmp_path, model, protocol="sliding", context=None):
    tables = runs.evaluate(tmp_path, TEXTS, model, None, protocol, context, shard_tokens=10_000)
    return tables["tokens"]["nll"].to_list()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flawed.with_fp8_scales, "14 weights.*weight_scale.*lacks their quantization_config"),
        (lambda f: flawed.with_config(f, num_hidden_layers=1), r"9 weights.*layers\.1\."),
        (
            lambda f: flawed.add_weights(f, **{"model.layers.0.mlp.up_proj.bias": torch.ones(64)}),
            r"1 weights.*up_proj\.bias",
        ),
    ],
)
def test_weights_that_go_unused_are_refused(tmp_path, spoil, message):
    with pytest.raises(ray_eval.EvaluationError, match=f"does not use {message}"):
        losses(tmp_path, spoil(tiny.save(tmp_path / "m", "llama")))


def test_harmless_weights_and_those_that_the_job_names_may_go_unused(tmp_path):
    expected = reference.evaluate(
        folder := tiny.save(tmp_path / "m", "llama"), "sliding", TEXTS, 32
    )
    names = "model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.layers.7.weight"
    names += "mtp.fc.weight", "model.layers.2.enorm.weight", "probe.weight"
    flawed.add_weights(folder, **{name: torch.ones(2) for name in names})
    flawed.with_config(folder, num_nextn_predict_layers=1)
    model = {"source": folder, "unused_weights": ["probe.*"]}
    assert losses(tmp_path, model) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"hf_overrides": {"max_position_embeddings": 128}}])
def test_dynamic_scaling_goes_by_each_windows_own_length(tmp_path, options):
    folder = tiny.save(tmp_path / "m", "llama", rope_parameters=flawed.DYNAMIC)
    windows = reference.windows("sliding", TEXTS, AutoTokenizer.from_pretrained(folder), 128)
    fresh = (AutoModelForCausalLM.from_pretrained(folder) for _ in windows)
    expected = [
        nll for m, w in zip(fresh, windows, strict=True) for nll in reference.losses(m, [w])
    ]
    model = {"source": folder, "engine_options": options}
    assert losses(tmp_path, model, context=128) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ray_eval.InputError, match="a limit of 128"):
        losses(tmp_path, model, context=129)


def test_a_roberta_decoder_has_two_positions_fewer_than_it_says(tmp_path):
    folder = tiny.save(tmp_path / "m", "roberta", is_decoder=True, pad_token_id=1)
    expected = reference.evaluate(folder, "lm-eval", TEXTS, tiny.LIMIT - 2)
    assert losses(tmp_path, folder, "lm-eval") == pytest.approx(expected, abs=1e-4)


def test_packed_weights_get_one_dtype_on_torch_however_it_was_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "installed", lambda: {"torch": {}})
    packed = {"quantization_config": {"quant_method": "gptq"}}
    model = runs.without_weights(tmp_path / "m", tiny.byte_tokenizer("eos"), **packed)
    models = [{"source": model, "engine": engine} for engine in ("auto", "torch", "vllm")]
    job = ray_eval.Job(**runs.job_in(tmp_path, TEXTS) | {"models": models})
    auto, named, on_vllm = choose_from_memory(expand(job)[0], "cpu")
    assert (auto.id, auto.dtype, on_vllm.dtype) == (named.id, "float32", "bfloat16")


@pytest.mark.parametrize(("perplexity", "is_warned"), [(2500, False), (math.exp(90), True)])
def test_a_model_far_worse_than_guessing_is_warned_of(tmp_path, capsys, perplexity, is_warned):
    model, other = (
        runs.without_weights(tmp_path / name, tiny.byte_tokenizer("eos"), vocab_size=258)
        for name in ("model", "other")
    )
    job = runs.job_in(tmp_path, TEXTS) | {"models": {"source": model, "tokenizer": other}}
    with runs.using(uniform(perplexity)):
        ray_eval.run(job)
    told = f"far worse than guessing among 258 tokens. The likely cause is that {other} is not its"
    assert (told in capsys.readouterr().err) == is_warned
