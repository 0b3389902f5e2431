"""Jobs on the real vLLM, from which private names have been removed."""

import pkgutil
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import ray_eval
from ray_eval.engines import vllm
from tests.conftest import needs_vllm
from tests.support import tiny
from tests.support.on_vllm import DEVICE, model_of, spec_of
from tests.support.training import CORPUS, PROTOCOL, expected_nll

pytestmark = [needs_vllm, pytest.mark.long]

GUARDS = [
    "vllm.distributed:tensor_model_parallel_all_gather",
    "vllm.model_executor.layers.linear:LinearBase",
    "vllm.model_executor.layers.logits_processor:LogitsProcessor._get_logits",
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding",
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model",
]
FOR_SWAPS = [
    "vllm.config:set_current_vllm_config",
    "vllm.transformers_utils.config:checkpoint_has_lm_head",
]


@contextmanager
def removed(name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute)
        yield patch


def probe_without(name, folder):
    assert vllm.DECLARATION.probe("model", spec_of(folder)) == ""
    with removed(name) as patch:
        patch.delitem(sys.modules, "ray_eval.engines.vllm.private")
        patch.delattr(vllm, "private")
        return vllm.DECLARATION.probe("model", spec_of(folder))


@pytest.mark.parametrize("name", GUARDS)
def test_without_a_guard_vllm_leaves_the_model_to_another_engine(apart, llama, name):
    obstacle = apart(probe_without, name, llama)
    assert obstacle.startswith("vLLM cannot serve it here")
    assert name.replace(":", ".").rpartition(".")[2] in obstacle


def run_without(name, job):
    """Also without the attributes by which its scheduler, its runner and its end are reached."""
    from ray_eval.engines.vllm import private

    def given_nothing(function):
        return lambda _, *more: function(SimpleNamespace(), *more)

    with pytest.MonkeyPatch.context() as patch:
        for function in "has_own_head", "repack_embeddings":  # vLLM itself needs the name
            patch.setattr(private, function, removed(name)(getattr(private, function)))
        for function in "set_prefill_chunk", "shut_down", "uses_v2_runner":
            patch.setattr(private, function, given_nothing(getattr(private, function)))
        return ray_eval.run(job).sort("model")["nll"].to_list()


@pytest.mark.parametrize("name", FOR_SWAPS)
def test_without_any_other_each_checkpoint_is_scored(apart, tmp_path, name):
    tokenizer = tiny.byte_tokenizer("eos")
    tied = {"tie_word_embeddings": True}
    folders = [tiny.save(tmp_path / str(n), "llama", tokenizer, seed=n, **tied) for n in (0, 1)]
    job = {"models": list(map(model_of, folders)), "corpora": CORPUS, "protocols": PROTOCOL}
    job |= {"executor": "local", "device": DEVICE, "threads": 1, "out": tmp_path / "out"}
    expected = [expected_nll(tiny.model("llama", n, **tied), tokenizer) for n in (0, 1)]
    assert apart(run_without, name, job) == pytest.approx(expected, rel=1e-4)
