"""Language models that come wrapped with a vision tower."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

import ray_eval
from ray_eval.engines.base import Window
from ray_eval.engines.catalog import load_engine
from ray_eval.engines.vllm import settings
from tests.conftest import needs_vllm
from tests.support import multimodal, reference, runs, tasks, tiny, two_models
from tests.support.architectures import random_windows
from tests.support.corpora import letters
from tests.support.on_vllm import DEVICE, gate_rows, model_of, score_each, spec_of

pytestmark = needs_vllm

TEXTS = [letters(n) for n in range(30, 70, 4)]


def two_saved(folder, architecture):
    both = multimodal.model(architecture), two_models.nudged(multimodal.model(architecture))
    for name, model in zip("pq", both, strict=True):
        model.save_pretrained(folder / name)
        tiny.byte_tokenizer("eos").save_pretrained(folder / name)
    return two_models.token_rows(*both, TEXTS, tiny.byte_tokenizer("eos"))


@pytest.mark.parametrize("architecture", sorted(multimodal.WRAPPERS))
@pytest.mark.long
def test_gates_on_both_engines_match_a_plain_loop(apart, tmp_path, architecture):
    expected = two_saved(tmp_path, architecture)
    for engine in ["torch"] + ["vllm"] * (architecture != "qwen3_5"):
        p, q = (model_of(tmp_path / name, engine) for name in "pq")
        (row,) = apart(gate_rows, tmp_path, TEXTS, p, [q])
        assert row["engine"] == engine
        two_models.check_means(row, expected)


def test_linear_attention_on_vllm_is_as_close_as_transformers_in_bfloat16(apart, tmp_path):
    expected, windows = two_saved(tmp_path, "qwen3_5"), random_windows()
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="linear attention need bfloat16"):
            apart(settings.check_servable, spec_of(tmp_path / "p"))
    exact, rounded = (
        np.array(reference.losses(multimodal.model("qwen3_5").to(dtype), windows))
        for dtype in (torch.float32, torch.bfloat16)
    )
    spec = replace(spec_of(tmp_path / "p"), dtype="bfloat16")
    ((losses, method),) = apart(score_each, [spec], windows)
    assert method == "tiled head"
    assert abs(losses - exact).mean() < 1.5 * abs(rounded - exact).mean()
    p, q = model_of(tmp_path / "p", "torch"), model_of(tmp_path / "q", dtype="bfloat16")
    (row,) = apart(gate_rows, tmp_path, TEXTS, p, [q])
    assert row["kld"] == pytest.approx(expected["kld"].mean(), rel=0.02)


def from_states(spec, windows):
    """Each target's loss from the hidden states, as a gate gets them."""
    gc.collect()
    given = [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in windows]
    (logits,) = load_engine(spec).with_states(given, lambda head, states: head.logits(states))
    targets = np.concatenate([window.ids[window.targets] for window in given])
    return -logits.cpu().log_softmax(1)[range(len(targets)), targets].numpy()


def test_a_hybrid_model_gives_its_states_with_a_task_in_the_job(apart, tmp_path):
    """With a cache of prefixes, vLLM would cut these windows at a block's end."""
    model, windows = multimodal.model("qwen3_5"), random_windows([700, 650])
    model.config.text_config.max_position_embeddings = 1024
    model.save_pretrained(tmp_path)
    spec = spec_of(tmp_path, 1024, max_num_batched_tokens=2048)
    losses = apart(from_states, replace(spec, dtype="bfloat16", shares_prefixes=True), windows)
    exact, rounded = (
        np.array(reference.losses(model.to(dtype), windows))
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert abs(losses - exact).mean() < 1.5 * abs(rounded - exact).mean()


def gated(job):
    return ray_eval.gate(job).filter(corpus="c")["kld"].item()


@pytest.mark.long
def test_a_hybrid_model_is_gated_on_long_text_and_a_task_in_one_job(apart, tmp_path):
    tokenizer, texts = tiny.byte_tokenizer("eos"), [letters(700), letters(650)]
    both = multimodal.model("qwen3_5"), two_models.nudged(multimodal.model("qwen3_5"))
    for name, model in zip("pq", both, strict=True):
        model.config.text_config.max_position_embeddings = 1024
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    job = runs.job_in(tmp_path, texts, context=1024) | {"device": DEVICE}
    job["corpora"] = [job["corpora"], {"source": tasks.quiz(count=6), "name": "quiz"}]
    job["gate"] = {"reference": model_of(tmp_path / "p", "torch")}
    job["models"] = model_of(tmp_path / "q", dtype="bfloat16", max_num_batched_tokens=2048)
    expected = two_models.token_rows(*both, texts, tokenizer, context=1024)["kld"].mean()
    assert apart(gated, job) == pytest.approx(expected, rel=0.02)
