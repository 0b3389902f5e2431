"""The llama.cpp engine on the real library, against plain Transformers loops."""

import itertools
import os
import signal
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch

from ray_eval.core.errors import EvaluationError, is_out_of_memory
from ray_eval.engines.base import EngineSpec, NoHead, Window
from ray_eval.engines.catalog import load_engine, named
from ray_eval.engines.llama_cpp.options import CACHE_TYPES
from ray_eval.engines.llama_cpp.process import Feed, shared_file
from ray_eval.engines.prefixes import in_order
from ray_eval.measures.divergence import kld
from tests.support import gguf_models, qwen_gguf, reference, tiny
from tests.support.architectures import losses_of, random_windows
from tests.support.gguf_models import EXACT, LONG_FROM, quantized, write
from tests.support.two_models import nudged

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
WIDE |= {"num_key_value_heads": 8, "initializer_range": 0.1}


def spec_of(file, longest=tiny.LIMIT + 1, device="cpu", options=EXACT, **more):
    return EngineSpec("llama-cpp", str(file), "float32", device, longest, options=options, **more)


def loaded(file, **settings):
    return closing(load_engine(spec_of(file, **settings)))


def as_windows(windows):
    return [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in windows]


def joined(scores, name):
    return np.concatenate([one[name] for one in scores])


@torch.no_grad()
def distributions(model, windows):
    rows = [model(torch.tensor(w.ids[None, :-1])).logits[0, w.targets[1:]] for w in windows]
    return torch.cat(rows).double().log_softmax(1)


class Kept:
    def write(self, content):
        self.content = content

    def read(self):
        return self.content


def gated(reference_engine, candidate_engine, windows):
    head = Kept()
    kept = kld.score_keeping_states(reference_engine, windows, head)
    return kept, kld.score_against(candidate_engine, windows, head, joined(kept, "state"))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(gguf_models.model(), tmp_path_factory.mktemp("gguf") / "F32.gguf")


# llama.cpp looks GELU up in a table of 16 bits.
@pytest.mark.parametrize(
    ("kind", "error"), [("llama", 1e-4), ("granite", 1e-4), ("gemma2", 1e-2), ("phi", 1e-2)]
)
def test_either_side_of_a_gate_has_the_models_distribution(tmp_path, kind, error):
    p_model, q_model = gguf_models.model(kind), nudged(gguf_models.model(kind))
    write(p_model, tmp_path / "p.gguf", split_max_tensors=8)
    windows = as_windows(random_windows())
    windows[-1].targets[3:30] = np.arange(27) % 4 == 0  # as in a chat
    # Batches end inside windows, and blocks of two rows inside batches.
    settings = {"options": EXACT | {"n_ubatch": 7}, "halvings": 16}
    with (
        loaded(min(tmp_path.glob("p-*.gguf")), **settings) as p_engine,
        loaded(write(q_model, tmp_path / "q.gguf"), **settings) as q_engine,
    ):
        kept, compared = gated(p_engine, q_engine, windows)
    p, q = distributions(p_model, windows), distributions(q_model, windows)
    targets = range(len(p)), np.concatenate([w.ids[w.targets] for w in windows])
    assert joined(kept, "logprob") == pytest.approx(p[targets].numpy(), abs=error)
    assert joined(compared, "logprob") == pytest.approx(q[targets].numpy(), abs=error)
    klds = (p.exp() * (p - q)).sum(1).numpy()
    assert joined(compared, "kld") == pytest.approx(klds, rel=error, abs=1e-5)
    assert joined(compared, "reference_logprob") == pytest.approx(joined(kept, "logprob"), abs=1e-5)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_K_M"])
def test_a_quantized_reference_is_rebuilt_from_16_bits_a_value(tmp_path, kind):
    """Its head's kernel rounds the states, so the exact ones would leave a KLD of about 2e-5."""
    file = quantized(write(gguf_models.model(**WIDE), tmp_path / "F32.gguf"), kind)
    windows = as_windows(random_windows())
    with loaded(file, options={}) as engine:
        kept, compared = gated(engine, engine, windows)
        assert joined(kept, "logprob") == pytest.approx(joined(engine.score(windows), "logprob"))
    assert joined(kept, "state").shape[1] == 2 * WIDE["hidden_size"]
    assert joined(compared, "kld").mean() < 1e-6


def test_a_head_that_does_not_give_the_logits_is_refused(tmp_path):
    """llama.cpp's Gemma 2 caps its logits at 30 if the file names no cap."""
    model = gguf_models.model("gemma2", initializer_range=1.0, final_logit_softcapping=30.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(gguf_models.KINDS["gemma2"][2], "final_logit_softcapping")
        write(model, tmp_path / "m.gguf")
    with loaded(tmp_path / "m.gguf") as engine, pytest.raises(NoHead, match="does not give"):
        kld.score_keeping_states(engine, as_windows(random_windows()), Kept())


def test_the_head_outlasts_its_file(tmp_path):
    model = gguf_models.model()
    with loaded(write(model, tmp_path / "m.gguf")) as engine:
        (tmp_path / "m.gguf").unlink()
        assert engine.head().weight.equal(model.lm_head.weight)


def questions():
    """Endings of one token and of several, some of which begin alike, after a common opening."""
    rng = np.random.default_rng(0)
    opening = rng.integers(256, size=12).tolist()
    endings = [[1], [2], [3], [1, 2, 3], [1, 2, 4], [1, 2], [7, 7], [1]]
    stems = [opening + rng.integers(256, size=length).tolist() for length in (0, 5, 6)]
    return [(stem + ending, len(ending)) for stem in stems for ending in endings]


@pytest.mark.parametrize(("kind", "error"), [("llama", 1e-4), ("gemma2", 1e-2), ("hybrid", 1e-3)])
def test_choices_that_share_a_prefix_score_as_they_do_alone(tmp_path, kind, error):
    model = qwen_gguf.model() if kind == "hybrid" else gguf_models.model(kind)
    if kind == "hybrid":
        qwen_gguf.write(model, gguf_models.TOKENIZER, tmp_path / "m.gguf")
    else:
        write(model, tmp_path / "m.gguf")
    with loaded(tmp_path / "m.gguf", shares_prefixes=True) as engine:
        found = -joined(engine.score_sharing(as_windows(questions())), "logprob")
        assert found == pytest.approx(losses_of(engine, questions()), abs=1e-3)
    assert found == pytest.approx(reference.losses(model, questions()), abs=error)


def test_a_shared_prefix_is_fed_once(file, monkeypatch):
    from ray_eval.engines.llama_cpp.decoder import Decoder, llama_cpp

    fed = []
    decode = llama_cpp.llama_decode

    def counting(context, batch):
        fed.append(batch.n_tokens)
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", counting)
    stem = list(range(20))
    endings = [[1], [2], [3], [7, 8, 9], [8, 8, 9]]
    branches = in_order(as_windows([(stem + ending, len(ending)) for ending in endings]))
    with shared_file() as shared:
        decoder = Decoder(spec_of(file, shares_prefixes=True), shared.fileno())
        decoder.begin([Feed(one.fed, one.places, one.shared) for one in branches], False)
        assert decoder.fill() == 9
    # The letters take the stem once. A longer ending takes its last token again, and two more.
    assert sum(fed) == 20 + 2 * 3


def test_a_windows_rounding_does_not_depend_on_the_others(file):
    windows = as_windows(random_windows())
    with loaded(quantized(file, "Q4_0"), options={"cache_type_k": "q4_0"}) as engine:
        together = joined(engine.score(windows), "logprob")
        apart = [engine.score([window])[0] for window in reversed(windows)]
    assert together == pytest.approx(joined(apart[::-1], "logprob"), abs=1e-5)


def test_a_smaller_cache_is_further_from_the_model(file):
    expected = np.array(reference.losses(gguf_models.model(), random_windows()))
    errors = []
    for keys, values in ("f32", "f32"), ("f16", "f16"), ("f16", "q8_0"), ("q4_0", "f16"):
        with loaded(file, options={"cache_type_k": keys, "cache_type_v": values}) as engine:
            errors.append(np.abs(losses_of(engine, random_windows()) - expected).mean())
    assert all(3 * a < b for a, b in itertools.pairwise(errors))


@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ({"rope_freq_base": 500}, {"rope_type": "default", "rope_theta": 500.0}),
        ({"rope_freq_scale": 0.25}, {"rope_type": "linear", "factor": 4.0}),
        (
            {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 16},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        ),
    ],
)
def test_rotary_settings_mean_what_they_do_in_transformers(file, options, rope):
    scaled = gguf_models.model(
        rope_parameters={"rope_theta": 10000.0} | rope, max_position_embeddings=64
    )
    with loaded(file, options=EXACT | options) as engine:
        found = losses_of(engine, random_windows())
    assert found == pytest.approx(reference.losses(scaled, random_windows()), abs=1e-3)


def test_long_rope_goes_by_the_longest_window(tmp_path):
    model = gguf_models.model("phi3")
    file = write(model, tmp_path / "m.gguf")
    for length in LONG_FROM + 1, LONG_FROM + 2:  # the last token is not fed
        with loaded(file, longest=length) as engine:
            found = losses_of(engine, random_windows([length]))
        assert found == pytest.approx(reference.losses(model, random_windows([length])), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"expert_count": 10**6}}, r"aborted: .*GGML_ASSERT\(.*n_expert"),
        ({"metadata": {"block_count": 3}}, "cannot load it: .*blk.2"),
        ({"metadata": {"attention.causal": False}}, "depend on later tokens"),
        ({"named": "llama9"}, "unknown model architecture: 'llama9'"),
    ],
)
def test_a_file_that_llama_cpp_cannot_run_raises_here(tmp_path, changes, message):
    before = psutil.Process().children()
    with pytest.raises(EvaluationError, match=message):
        load_engine(spec_of(write(gguf_models.model(), tmp_path / "m.gguf", **changes)))
    assert psutil.Process().children() == before


def test_a_path_object_on_the_import_path_does_no_harm(file, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, file.parent])
    assert named("llama-cpp").probe("m", spec_of(file)) == ""


@pytest.mark.long
@pytest.mark.parametrize("kind", CACHE_TYPES)
def test_every_listed_cache_type_runs(file, kind):
    expected = np.array(reference.losses(gguf_models.model(), random_windows()))
    with loaded(file, options={"cache_type_k": kind, "cache_type_v": kind}) as engine:
        assert np.corrcoef(losses_of(engine, random_windows()), expected)[0, 1] > 0.95


def test_a_cache_type_that_does_not_fit_the_heads_is_named(tmp_path):
    model = gguf_models.model(head_dim=16, num_attention_heads=4, num_key_value_heads=4)
    with pytest.raises(EvaluationError, match="K cache type q8_0 with block size 32"):
        load_engine(spec_of(write(model, tmp_path / "m.gguf"), options={"cache_type_k": "q8_0"}))


def test_a_process_that_the_kernel_kills_counts_as_out_of_memory(file):
    before = set(psutil.Process().children())
    with loaded(file) as engine:
        (child,) = set(psutil.Process().children()) - before
        os.kill(child.pid, signal.SIGKILL)
        with pytest.raises(EvaluationError) as raised:
            losses_of(engine, random_windows())
    assert is_out_of_memory(raised.value)


@pytest.mark.parametrize("settings", [{"device": "gpu"}, {"options": {"n_gpu_layers": 9}}])
def test_a_build_for_cpus_does_not_pretend_to_use_a_gpu(file, settings):
    import llama_cpp

    if llama_cpp.llama_supports_gpu_offload():
        pytest.skip("this build has a GPU")
    assert "without a GPU back end" in named("llama-cpp").probe("m", spec_of(file, **settings))
