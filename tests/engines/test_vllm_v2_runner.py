"""The model runner and the scheduling that vLLM takes on CUDA."""

import gc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from ray_eval.engines.catalog import load_engine
from ray_eval.engines.vllm import settings
from tests.conftest import needs_vllm
from tests.support import reference, tiny, vllm_process
from tests.support.architectures import losses_of, random_windows
from tests.support.on_vllm import spec_of
from tests.support.prefixes import questions, shared

GIB = 2**30


@pytest.fixture(scope="module")
def on_v2():
    with vllm_process.started(vllm_process.with_cudas_runner) as call:
        yield call


def loaded_on_v2(spec):
    gc.collect()
    engine = load_engine(spec)
    config = engine._llm.llm_engine.vllm_config
    assert config.use_v2_model_runner
    assert config.scheduler_config.async_scheduling
    return engine


def fresh_and_swapped(specs, windows):
    engine = loaded_on_v2(specs[0])
    found = [losses_of(engine, windows)]
    for spec in specs[1:]:
        engine.swap(spec)
        found.append(losses_of(engine, windows))
    return found, engine.method


@needs_vllm
@pytest.mark.long
def test_the_tap_holds_through_chunked_prefill_and_swaps(on_v2, tmp_path):
    models, windows = [tiny.model("llama", seed) for seed in (0, 1)], random_windows()
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    specs = [spec_of(tmp_path / number, max_num_batched_tokens=24) for number in "010"]
    (*found, again), method = on_v2(fresh_and_swapped, specs, windows)
    assert method == "tiled head"
    for model, losses in zip(models, found, strict=True):
        assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)
    assert np.array_equal(found[0], again)


@needs_vllm
def test_prefixes_are_shared(on_v2, tmp_path):
    model, windows = tiny.model("llama", max_position_embeddings=160), questions()[:24]
    model.save_pretrained(tmp_path)
    losses, shares, fed = on_v2(shared, spec_of(tmp_path, 160), windows)
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)
    assert (shares, 0 < fed < 0.4) == (True, True)


def by_prompt_logprobs(spec, windows):
    """Also gives the most tokens that were fed at once."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    with patch("ray_eval.engines.vllm.worker.separate_head", return_value=None):
        engine = loaded_on_v2(spec)
    forward, fed = LlamaForCausalLM.forward, []

    def noted(self, **inputs):
        fed.append(len(inputs["positions"]))
        return forward(self, **inputs)

    with patch.object(LlamaForCausalLM, "forward", noted):
        return losses_of(engine, windows), engine.method, max(fed)


@needs_vllm
def test_prompt_logprobs_keep_the_whole_chunk(on_v2, tmp_path):
    model, windows = tiny.model("llama", max_position_embeddings=300), random_windows([301, 9])
    model.save_pretrained(tmp_path)
    losses, method, fed = on_v2(by_prompt_logprobs, spec_of(tmp_path, 301, 2**20), windows)
    assert (method, fed) == ("prompt log-probs", 308)
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)


def share_on_a_card(spec, gib):
    from vllm.platforms import current_platform

    with patch.object(type(current_platform), "get_device_total_memory", lambda _: gib * GIB):
        on_gpu = replace(spec, device="gpu", options={})
        return settings.with_memory_share(on_gpu)["gpu_memory_utilization"]


@needs_vllm
def test_memory_is_sized_for_the_runner_that_vllm_picks(on_v2, llama):
    # 1,024 rows of 2¹⁷ logits at 12 bytes are 1.5 GiB, beside the 2 GiB for measures.
    assert on_v2(share_on_a_card, spec_of(llama, vocabulary=2**17), 28) == 1 - 3.5 / 28


def test_a_70b_model_fits_two_80_gb_cards_with_room_for_what_vllm_does_not_plan():
    spec = replace(spec_of("", 8192, 128_256), device="gpu")
    card, weights, cache = 79.6 * GIB, 70.6e9 * 2 / 2, 16384 * 160 * 2**10  # of each rank
    share = settings.memory_share(spec, card, uses_v2=True)
    assert share * card > weights + cache + 4 * GIB
    assert (1 - share) * card > 1024 * 128_256 * 12 + 128_256 * 8192
    assert settings.memory_share(replace(spec, halvings=1), card, uses_v2=True) < share
    assert settings.memory_share(spec, 28 * GIB, False) < settings.memory_share(
        spec, 28 * GIB, True
    )
