"""What a question's choices begin with is computed once, and each scores as it would alone."""

import pytest

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from ray_eval.engines.torch import trees
from tests.conftest import needs_vllm
from tests.support import reference, tiny
from tests.support.architectures import ARCHITECTURES
from tests.support.on_vllm import spec_of
from tests.support.prefixes import LIMIT, questions, shared


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bloom"])
def test_on_torch_wherever_a_mask_can_do_it(tmp_path, architecture):
    settings = ARCHITECTURES.get(architecture, {}) | {"max_position_embeddings": LIMIT}
    model, windows = tiny.model(architecture, **settings), questions(shots=20)
    model.save_pretrained(tmp_path)
    spec = EngineSpec("torch", str(tmp_path), "float32", "cpu", LIMIT + 1)
    losses, shares, fed = shared(spec, windows)
    assert losses == pytest.approx(reference.losses(model, windows), rel=1e-4, abs=1e-3)
    # A state, a short sliding window, ALiBi, and rotary scaling that goes by the batch's length.
    assert shares == (architecture not in ("mamba", "mistral", "bloom", "phi3"))
    assert fed < 0.25 if shares else fed >= 1


@pytest.mark.parametrize(("architecture", "shares"), [("llama", True), ("lfm2", False)])
def test_in_16_bits_a_convolution_across_choices_is_not_taken_for_rounding(
    tmp_path, architecture, shares
):
    kinds = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    shape = {"initializer_range": 0.05, "max_position_embeddings": LIMIT}
    tiny.model(architecture, **shape, **kinds).save_pretrained(tmp_path)
    spec = EngineSpec("torch", str(tmp_path), "bfloat16", "cpu", LIMIT, shares_prefixes=True)
    assert ("shared prefixes" in load_engine(spec).fast_paths) == shares


# Each is right in short rows. It goes by the place in the row, or attends to nothing far away.
LLAMA_4 = {"no_rope_layers": [1, 0], "intermediate_size_mlp": 64, "num_local_experts": 2}
PAST_THE_SAMPLE = {
    "llama4_text": LLAMA_4 | {"floor_scale": 140},
    "mistral": {"sliding_window": 100},
}


@pytest.mark.parametrize("architecture", PAST_THE_SAMPLE)
def test_what_shows_only_in_long_rows_is_found_without_the_config(
    tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(trees, "_LOCAL_ATTENTION", ())
    model = tiny.model(architecture, max_position_embeddings=LIMIT, **PAST_THE_SAMPLE[architecture])
    model.save_pretrained(tmp_path)
    spec = EngineSpec("torch", str(tmp_path), "float32", "cpu", LIMIT)
    for windows, may_share in (questions(0)[:4], True), (questions(100), False):
        losses, _, fed = shared(spec, windows)
        assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)
        assert (fed < 1) == may_share


@pytest.mark.parametrize(("floor_scale", "may_share"), [(140, False), (8192, True)])
def test_in_16_bits_a_slight_scaling_by_place_is_not_taken_for_rounding(
    tmp_path, floor_scale, may_share
):
    settings = LLAMA_4 | {"floor_scale": floor_scale, "attn_scale": 0.02}
    tiny.model("llama4_text", max_position_embeddings=LIMIT, **settings).save_pretrained(tmp_path)
    spec = EngineSpec("torch", str(tmp_path), "bfloat16", "cpu", LIMIT)
    _, _, fed = shared(spec, questions(20))
    assert (fed < 1) == may_share


def test_on_torch_a_window_past_a_sliding_one_goes_alone(tmp_path):
    model = tiny.model("mistral", sliding_window=40, max_position_embeddings=LIMIT)
    model.save_pretrained(tmp_path)
    spec, windows = EngineSpec("torch", str(tmp_path), "float32", "cpu", LIMIT), questions(20)
    losses, shares, _ = shared(spec, windows)
    assert shares
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)


@needs_vllm
def test_on_vllm_through_its_cache_of_prefixes(apart, tmp_path):
    model, windows = tiny.model("llama", max_position_embeddings=LIMIT), questions()
    model.save_pretrained(tmp_path)
    losses, shares, fed = apart(shared, spec_of(tmp_path, LIMIT), windows)
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)
    assert shares
    assert 0 < fed < 0.3
