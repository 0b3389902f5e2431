import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines import cpu, head
from ray_eval.engines.base import EngineSpec, Window
from ray_eval.engines.catalog import load_engine
from tests.support import reference, tiny
from tests.support.architectures import ARCHITECTURES, losses_of, random_windows


def engine_for(model, folder, longest=tiny.LIMIT, dtype="float32", **options):
    if model:
        model.save_pretrained(folder)
    return load_engine(
        EngineSpec("torch", str(folder), dtype, "cpu", longest, threads=2, options=options)
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_fast_paths_match_the_ordinary_forward_pass(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(head, "_CPU_TILE", (7, 100))
    model = tiny.model(architecture, **ARCHITECTURES[architecture])
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    engine, windows = engine_for(model, tmp_path), random_windows()
    assert engine.method == "tiled head"
    # Mamba multiplies by a layer's weight without calling the layer, and has no MLP.
    assert engine.fast_paths == ["packed layers", "short last layer"] * (architecture != "mamba")
    assert losses_of(engine, windows) == pytest.approx(
        reference.losses(model, windows), rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize(
    "twist",
    [
        lambda logits: logits * 1.01,
        lambda logits: logits.clamp(-40, 40),
        lambda logits: logits[..., :256],
    ],
)
def test_a_head_with_an_unknown_twist_takes_the_ordinary_path(tmp_path, monkeypatch, twist):
    ordinary = LlamaForCausalLM.forward

    def forward(self, *arguments, **keywords):
        output = ordinary(self, *arguments, **keywords)
        output.logits = twist(output.logits)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    model, windows = tiny.model("llama"), random_windows()
    engine = engine_for(model, tmp_path)
    assert engine.method == "ordinary forward pass"
    assert losses_of(engine, windows) == pytest.approx(reference.losses(model, windows), abs=1e-4)


def test_the_ordinary_path_has_float32_logits_too(tmp_path, monkeypatch):
    model, windows = tiny.model("llama"), random_windows([31])
    monkeypatch.setattr("ray_eval.engines.torch.engine.separate_head", lambda *_: None)
    ordinary = engine_for(model, tmp_path, dtype="bfloat16")
    ((ids, count),), fed = windows, torch.tensor([windows[0][0][:-1]])
    plain = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    states = plain.model(fed).last_hidden_state[0, -count:].double()
    logprobs = (states @ plain.lm_head.weight.double().T).log_softmax(1).detach()
    assert ordinary.method == "ordinary forward pass"
    expected = -logprobs[range(count), ids[-count:]].numpy()
    assert losses_of(ordinary, windows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
def test_layers_are_packed_for_either_kind_of_cpu(tmp_path, monkeypatch, capability, architecture):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model, windows = tiny.model(architecture), random_windows()
    engine = engine_for(model, tmp_path)
    assert "packed layers" in engine.fast_paths
    assert losses_of(engine, windows) == pytest.approx(reference.losses(model, windows), abs=1e-4)


def test_packed_layers_that_differ_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu._PackedLinear, "forward", lambda self, rows: self._multiply(rows, None))
    model, windows = tiny.model("gpt2"), random_windows()
    torch.nn.init.normal_(model.transformer.h[0].mlp.c_fc.bias)
    engine = engine_for(model, tmp_path)
    assert engine.fast_paths == ["short last layer"]
    assert losses_of(engine, windows) == pytest.approx(reference.losses(model, windows), abs=1e-4)


def test_a_last_mlp_that_looks_back_is_run_in_full(tmp_path, monkeypatch):
    ordinary = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: ordinary(self, rows.cumsum(1)))
    model, windows = tiny.model("llama"), random_windows()
    engine = engine_for(model, tmp_path)
    assert engine.fast_paths == ["packed layers"]
    assert losses_of(engine, windows) == pytest.approx(reference.losses(model, windows), abs=1e-4)


def test_a_swap_gives_the_bits_of_a_fresh_engine(tmp_path):
    running = engine_for(tiny.model("llama"), tmp_path / "first")
    fresh = engine_for(tiny.model("gpt2"), tmp_path / "second")
    running.swap(EngineSpec("torch", str(tmp_path / "second"), "float32", "cpu", 32, threads=2))
    assert np.array_equal(*(losses_of(engine, random_windows()) for engine in (running, fresh)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_dtypes_keep_the_tiled_head(tmp_path, dtype):
    model, windows = tiny.model("granite", logits_scaling=3.0), random_windows()
    engine = engine_for(model, tmp_path, dtype=dtype)
    assert engine.method == "tiled head"
    expected = sum(reference.losses(model, windows))
    assert losses_of(engine, windows).sum() == pytest.approx(expected, rel=1e-2)


def test_targets_are_any_mask(tmp_path):
    model, (ids, _) = tiny.model("llama"), random_windows([20])[0]
    mask = np.isin(np.arange(20), [1, 2, 7, 18])
    (scores,) = engine_for(model, tmp_path).score([Window(np.array(ids), mask)])
    expected = np.array(reference.losses(model, [(ids, 19)]))[mask[1:]]
    assert -scores["logprob"] == pytest.approx(expected, abs=1e-4)


def test_a_model_that_is_sure_of_a_count_has_perplexity_one(tmp_path):
    model = tiny.model("llama", vocab_size=64, tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(64))
        model.lm_head.weight.copy_(torch.eye(64).roll(1, 0) * 10)
    losses = losses_of(engine_for(model, tmp_path), [(list(range(32)), 31)])
    assert np.exp(losses.mean()) == pytest.approx(1, abs=1e-6)


def test_windows_score_alike_alone_together_and_in_any_order(tmp_path):
    engine = engine_for(tiny.model("llama"), tmp_path, longest=128)
    (start, _), (one, _), (other, _) = random_windows([100, 20, 10])
    windows = [(start + one, 119), (start + other, 109), (other, 9)]
    alone = [losses_of(engine, [window]) for window in windows]
    assert losses_of(engine, windows) == pytest.approx(np.concatenate(alone), abs=1e-4)
    assert losses_of(engine, windows[::-1]) == pytest.approx(np.concatenate(alone[::-1]), abs=1e-4)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_window_by_vocabulary_logits_never_exist(tmp_path):
    """Here they would have more than 2³¹ entries."""
    length, vocabulary = 14_400, 150_000
    shape = {"hidden_size": 8, "head_dim": 4, "intermediate_size": 8, "num_hidden_layers": 1}
    model = tiny.model("llama", vocab_size=vocabulary, max_position_embeddings=length, **shape)
    model.set_attn_implementation("sdpa")
    ids = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    engine = engine_for(model, tmp_path, longest=length)
    with LargestTensor() as largest:
        losses = losses_of(engine, [(ids.tolist(), length - 1)])
    assert largest.elements < length * vocabulary / 500

    places = torch.tensor([0, 1023, 1024, 9000, length - 2])
    with torch.no_grad():
        logits = model(ids[None], logits_to_keep=places).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, ids[places + 1], reduction="none")
    assert len(losses) == length - 1
    assert losses[places] == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_config_override_takes_effect(tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    engine, windows = engine_for(tiny.model("llama"), tmp_path, hf_overrides=rope), random_windows()
    expected = reference.losses(tiny.model("llama", **rope), windows)
    assert losses_of(engine, windows) == pytest.approx(expected, abs=1e-4)


def test_missing_weights_are_not_made_up(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if name != "lm_head.weight"}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lack 1 weights, such as lm_head\.weight"):
        engine_for(None, tmp_path)


def test_a_model_that_sees_the_answer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="depend on later tokens"):
        engine_for(tiny.model("bert"), tmp_path)


def test_torchs_own_error_is_known_as_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
    assert is_out_of_memory(torch.OutOfMemoryError())
    assert not is_out_of_memory(RuntimeError("shapes differ"))


def test_a_models_own_code_does_not_run_unasked(tmp_path):
    folder, trace = tiny.save(tmp_path / "custom", "llama"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(trace)!r}, 'w')")
    classes = '{"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Custom"}'
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', f'"custom", "auto_map": {classes}'))
    with pytest.raises(ValueError, match="trust_remote_code"):
        engine_for(None, folder)
    assert not trace.exists()
