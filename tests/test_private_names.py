"""Each library's private names stand in one file. These tests say which has gone."""

import ast
import subprocess
import sys

import pytest
import torch

from ray_eval.engines import torch_private
from tests.conftest import REPOSITORY, needs_vllm

PACKAGE = REPOSITORY / "ray_eval"
FILES = {"executors/ray/private.py", "engines/vllm/private.py", "engines/torch_private.py"}
OF_PYTHON = {"_asdict", "_exit", "_replace", "_xoptions"}
CURE = "is gone from this version. Fix the package's file of that library's private names"

OF_RAY = [
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._private.worker:_worker_logs_enabled",
    "ray._private.services:get_node",
    "ray._private.services:start_ray_process",
    "ray._private.node:Node.start_monitor",
    "ray._private.node:Node.start_api_server",
    "ray._private.node:Node.start_log_monitor",
    "ray._raylet:AuthenticationTokenLoader.reset_cache",
]
OF_VLLM = [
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
import pkgutil, sys
for name in sys.argv[1:]:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        print("missing", name)
"""


@pytest.mark.parametrize("names", [OF_RAY, pytest.param(OF_VLLM, marks=needs_vllm)])
def test_those_of_ray_and_vllm_are_there(names):
    """In a process apart, since importing vLLM changes torch."""
    told = subprocess.check_output([sys.executable, "-c", FIND_MISSING, *names], text=True)
    missing = [line.split()[1] for line in told.splitlines() if line.startswith("missing")]
    assert not missing, f"{', '.join(missing)} {CURE}."


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    "name", ["_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"]
)
def test_those_of_torch_are_there(name):
    assert hasattr(torch.ops.mkldnn, name), f"torch.ops.mkldnn.{name} {CURE}."


def test_those_of_torchs_modules_are_there():
    module = torch.nn.BatchNorm1d(1)
    assert "running_mean" in torch_private.own_buffers(module), f"Module._buffers {CURE}."
    compiled = torch.compile(module, backend="eager")
    assert torch_private.uncompiled(compiled) is module, f"OptimizedModule._orig_mod {CURE}."


def test_that_of_transformers_is_there():
    from transformers import LlamaConfig

    config = LlamaConfig(attn_implementation="eager")
    assert torch_private.attention_implementation(config) == "eager", f"That attribute {CURE}."


def test_those_in_torchs_pickles_are_there():
    try:
        assert torch_private.pickled_names()
    except AttributeError as error:
        pytest.fail(f"{error.name} {CURE}.")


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
    assert using == FILES
