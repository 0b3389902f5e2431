"""What only a GPU can show. These need neither Ray nor vLLM."""

from functools import partial

import numpy as np
import pytest
import torch

from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from ray_eval.engines.head import Head, target_logprobs
from ray_eval.measures.confidence import tempering
from ray_eval.measures.divergence import kld
from tests.support import multimodal, reference, tiny
from tests.support.architectures import ARCHITECTURES, losses_of, random_windows
from tests.support.prefixes import LIMIT, questions, shared

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("name", [*ARCHITECTURES, *multimodal.WRAPPERS])
def test_each_architecture_is_loaded_onto_the_gpu_and_scores_as_on_a_cpu(
    name, tmp_path, monkeypatch
):
    is_wrapped, windows = name in multimodal.WRAPPERS, random_windows()
    model = multimodal.model(name) if is_wrapped else tiny.model(name, **ARCHITECTURES[name])
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(type(model), "to", lambda *_: pytest.fail("it was loaded on the host"))
    engine = load_engine(EngineSpec("torch", str(tmp_path), "float32", "gpu", tiny.LIMIT + 1))
    assert engine.method == "tiled head"
    expected = reference.losses(model, windows)
    assert losses_of(engine, windows) == pytest.approx(expected, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_head_accumulates_in_float32_and_never_makes_the_host_wait(dtype):
    torch.manual_seed(0)
    weight, states = (torch.randn(rows, 64, device="cuda", dtype=dtype) for rows in (9000, 5000))
    head, targets = Head(weight), torch.randint(9000, (5000,), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = head.reduce(states, targets, target_logprobs)
        head.reduce(states, targets, partial(tempering._reduce, [0.5]))
        divergence = kld.compare(head, states, head, states, targets)["kld"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = (states.double() @ weight.double().T).log_softmax(1)[range(5000), targets]
    assert (found - expected).abs().max() < 1e-4
    assert divergence.max() < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_prefixes_are_shared_and_change_no_score(tmp_path, dtype):
    model, windows = tiny.model("llama", max_position_embeddings=LIMIT), questions(shots=20)
    model.save_pretrained(tmp_path)
    losses, _, fed = shared(EngineSpec("torch", str(tmp_path), dtype, "gpu", LIMIT), windows)
    assert fed < 0.25
    exact = np.array(reference.losses(model, windows))
    rounded = np.array(reference.losses(model.to(getattr(torch, dtype)), windows))
    assert abs(losses - exact).mean() < max(1e-4, 3 * abs(rounded - exact).mean())


def test_cudnns_attention_is_not_used_and_stays_on_for_the_caller(tmp_path):
    tiny.model("llama", head_dim=64).save_pretrained(tmp_path)
    engine = load_engine(EngineSpec("torch", str(tmp_path), "bfloat16", "gpu", tiny.LIMIT + 1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        losses_of(engine, random_windows())
    attention = [event.key for event in profile.key_averages() if "attention" in event.key]
    assert attention
    assert not [name for name in attention if "cudnn" in name]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_full_gpu_is_known_as_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**44, device="cuda")
    assert is_out_of_memory(failure.value)
