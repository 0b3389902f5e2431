"""Each library's private names stand in one file. None has gone, and a job can do without each."""

import ast
import operator
import pkgutil
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray
import torch
from packaging.requirements import Requirement
from transformers import LlamaConfig

import ray_eval
from benchmarks.gguf_file import write_gguf
from ray_eval.core.patching import find
from ray_eval.corpus.chat_templates import _render_all
from ray_eval.engines import torch_private
from ray_eval.engines.torch.trees import longest_row
from ray_eval.executors.ray import private as ray_private
from ray_eval.executors.ray import session
from tests.conftest import REPOSITORY, needs_vllm
from tests.support import tiny
from tests.support.training import CORPUS, PROTOCOL, expected_nll, with_dropout

PACKAGE = REPOSITORY / "ray_eval"
FILES = {
    "executors/ray/private.py",
    "engines/vllm/private.py",
    "engines/torch_private.py",
    "engines/llama_cpp/private.py",
    "corpus/lm_eval/inside/private.py",
}
OF_PYTHON = {"_asdict", "_exit", "_replace", "_xoptions"}
CURE = "is gone from this version. Fix the package's file of that library's private names"

FOR_A_QUIET_RAY = [
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._raylet:AuthenticationTokenLoader.instance",
    "ray._raylet:AuthenticationTokenLoader.reset_cache",
]
FOR_A_QUICK_RAY = [
    "ray._private.worker:_worker_logs_enabled",
    "ray._private.services:get_node",
    "ray._private.services:start_ray_process",
    "ray._private.node:Node.start_monitor",
    "ray._private.node:Node.start_api_server",
    "ray._private.node:Node.start_log_monitor",
]
OF_ONEDNN = ["_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"]
OF_LAYERS = [
    "transformers.activations:NewGELUActivation",
    "transformers.activations:FastGELUActivation",
    "transformers.pytorch_utils:Conv1D",
]
OF_COMPILE = "torch._dynamo:OptimizedModule"
OF_FSDP = "torch.distributed.fsdp._runtime_utils:_reshard"
OF_GGUF = "transformers.modeling_gguf_pytorch_utils:tqdm"
OF_CHATS = "transformers.utils.chat_template_utils:render_jinja_template"
OF_PICKLES = list(torch_private._CALLED_BY_PICKLES)
OF_VLLM = [
    "vllm.compilation.decorators:_support_torch_compile",
    "vllm.config:set_current_vllm_config",
    "vllm.config:VllmConfig.use_v2_model_runner",
    "vllm.distributed:tensor_model_parallel_all_gather",
    "vllm.model_executor.layers.linear:LinearBase",
    "vllm.model_executor.layers.logits_processor:LogitsProcessor._get_logits",
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding",
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model",
    "vllm.transformers_utils.config:checkpoint_has_lm_head",
    "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackend.supports_head_size",
]
FIND_MISSING = """
import sys
from ray_eval.core.patching import find
print("missing:", *(name for name in sys.argv[1:] if find(name) is None))
"""
TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.mark.parametrize(
    "name",
    [*FOR_A_QUIET_RAY, *FOR_A_QUICK_RAY, *OF_LAYERS, *OF_PICKLES, OF_COMPILE, OF_FSDP, OF_GGUF],
)
def test_it_is_there(name):
    assert find(name) is not None, f"{name} {CURE}."


@needs_vllm
def test_those_of_vllm_are_there():
    """In a process apart, since importing vLLM changes torch."""
    told = subprocess.check_output([sys.executable, "-c", FIND_MISSING, *OF_VLLM], text=True)
    missing = told.rpartition("missing:")[2].split()
    assert not missing, f"{', '.join(missing)} {CURE}."


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_those_of_onednn_are_there():
    assert all(hasattr(torch.ops.mkldnn, name) for name in OF_ONEDNN), f"An operator {CURE}."
    assert torch_private.has_onednn_linear(torch.float32), f"An operator's signature {CURE}."


def test_those_of_modules_and_configs_are_there():
    module = torch.nn.BatchNorm1d(1)
    assert torch_private.own_buffers(module)["running_mean"] is module.running_mean
    assert torch_private.uncompiled(torch.compile(module, backend="eager")) is module
    config = LlamaConfig(attn_implementation="eager")
    assert torch_private.attention_implementation(config) == "eager", f"That attribute {CURE}."


@contextmanager
def hidden(*names):
    """Hides them from this package alone, as renaming would, since their library needs them."""
    resolve = pkgutil.resolve_name

    def resolve_others(name):
        if name in names:
            raise AttributeError(name)
        return resolve(name)

    with patch.object(pkgutil, "resolve_name", resolve_others):
        yield


@pytest.fixture
def check_job(tmp_path, gpt2):
    def check(model=gpt2, architecture="gpt2", **keys):
        job = {"models": model, "corpora": CORPUS, "protocols": PROTOCOL, "out": tmp_path / "out"}
        found = ray_eval.run(job | {"engine": "torch", "device": "cpu", "executor": "local"} | keys)
        expected = expected_nll(tiny.model(architecture), TOKENIZER)
        assert found["nll"][0] == pytest.approx(expected, rel=1e-5)

    return check


@pytest.mark.parametrize("name", OF_LAYERS)
def test_a_job_does_without_a_layer(check_job, name):
    with hidden(name):
        check_job()


@pytest.mark.parametrize("stand_in", [None, operator.neg], ids=["gone", "other arguments"])
@pytest.mark.parametrize("name", OF_ONEDNN)
def test_a_job_does_without_an_operator(check_job, monkeypatch, name, stand_in):
    operators = {other: getattr(torch.ops.mkldnn, other, None) for other in OF_ONEDNN}
    del operators[name]
    if stand_in:
        operators[name] = stand_in
    monkeypatch.setattr(torch_private, "_onednn", SimpleNamespace(**operators))
    uncached = torch_private.has_onednn_linear.__wrapped__
    monkeypatch.setattr(torch_private, "has_onednn_linear", uncached)
    assert not torch_private.has_onednn_linear(torch.bfloat16)
    check_job()


def test_a_gguf_file_loads_without_its_progress_bar(check_job, tmp_path, llama, gpt2):
    write_gguf(llama, tmp_path / "model.gguf")
    with hidden(OF_GGUF):
        check_job({"source": tmp_path / "model.gguf", "tokenizer": gpt2}, "llama")


def test_a_chat_is_rendered_without_transformers_helper():
    source = "{{ bos_token }}{{ tools[0].name }}{{ mood }}{{ messages[0].content }}"
    variables = {"bos_token": "<s>", "tools": [{"name": "f"}], "mood": "!"}
    chats = [[{"role": "user", "content": "hi"}]]
    assert find(OF_CHATS), f"{OF_CHATS} {CURE}."
    with hidden(OF_CHATS):
        assert _render_all(chats, chat_template=source, **variables) == ["<s>f!hi"]


@pytest.mark.parametrize("name", OF_PICKLES)
def test_pickles_lose_only_the_name_that_is_gone(name):
    every = torch_private.pickled_names()
    with hidden(name):
        left = torch_private.pickled_names()
    assert [gone for _, gone in every.keys() - left.keys()] == [name.partition(":")[2]]


def test_a_compiled_model_is_scored_through_its_wrapper():
    compiled = torch.compile(with_dropout(), backend="eager")
    with hidden(OF_COMPILE):
        found = ray_eval.Evaluator(CORPUS, TOKENIZER, PROTOCOL)(compiled)
    assert found["nll"][0] == pytest.approx(expected_nll(with_dropout(), TOKENIZER), rel=1e-6)


def test_an_unknown_attention_gets_no_mask_of_shared_prefixes():
    assert longest_row(SimpleNamespace(), 100) == 0


def test_the_quiet_releases_of_ray_are_those_that_can_be_installed():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    (allowed,) = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "ray")
    assert tuple(allowed.filter(f"2.{n}" for n in range(200))) == ray_private.QUIET_RELEASES


@pytest.mark.parametrize("change", [*FOR_A_QUIET_RAY, "2.55.1", "3.0.0"])
def test_a_ray_that_may_be_loud_is_never_started(check_job, monkeypatch, capsys, change):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    if change not in FOR_A_QUIET_RAY:
        monkeypatch.setattr(ray, "__version__", change)
    with hidden(change):
        check_job(executor="ray")
        with pytest.raises(ray_eval.InputError, match="off the network"), session.quiet_settings():
            pass
    assert "cannot be kept off the network" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", FOR_A_QUICK_RAY)
def test_ray_is_prepared_without(name):
    before = {other: find(other) for other in FOR_A_QUICK_RAY}
    with (
        hidden(name),
        ray_private.driver_settings(verbose=False),
        ray_private.starting_head({}, verbose=False, give_up=time.monotonic()),
    ):
        assert ray_private.obstacle_to_starting() is None
        changed = {other for other in before if find(other) not in (None, before[other])}
    assert changed == before.keys() - {name}
    assert {other: find(other) for other in before} == before


@pytest.mark.long
def test_a_job_runs_on_ray_without_any_that_only_speeds_it_up(check_job, capsys):
    with hidden(*FOR_A_QUICK_RAY):
        check_job(executor="ray")
    assert "Executor: ray" in capsys.readouterr().err


def foreign_private_names(tree):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(one.name for one in node.names)]
            names = ".".join(dotted).split(".")
            if dotted[0].startswith("vllm.") and dotted[0] != "vllm.platforms":
                yield dotted[0]
        yield from (n for n in names if n.startswith("_") and not n.endswith("__"))


def test_no_other_file_uses_one():
    using = {
        str(file.relative_to(PACKAGE))
        for file in PACKAGE.rglob("*.py")
        if set(foreign_private_names(ast.parse(file.read_bytes()))) - OF_PYTHON
    }
    assert using <= FILES
