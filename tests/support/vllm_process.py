"""A process apart for the real vLLM, since importing it changes torch and the environment."""

import contextlib
import importlib.util
import multiprocessing
import operator
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.vllm import settings


@contextlib.contextmanager
def started(prepare):
    """Yields what calls a function there."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_up, (prepare,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def _set_up(prepare):
    import torch

    device = "gpu" if torch.cuda.is_available() else "cpu"
    settings.set_environment(EngineSpec("vllm", "", "float32", device, 2))
    if device == "cpu":
        prepare()
    # vLLM and the executor would start a process for each architecture, and import vLLM there.
    patch("vllm.model_executor.models.registry._run_in_subprocess", operator.call).start()
    patch("ray_eval.executors.local.ask_alone", lambda question, _: question()).start()


def with_torchvision():
    """As on a GPU. `make test` keeps it aside, since it does not import beside a CPU's torch."""
    import torch

    if importlib.util.find_spec("torchvision"):
        return
    for kernel in "nms", "qnms":
        torch.library.define(f"torchvision::{kernel}", "(Tensor a, Tensor b, float c) -> Tensor")
    with patch.object(sys, "path", [*sys.path, f"{sys.prefix}/vision"]):  # ranks would inherit it
        import torchvision  # noqa: F401
        from transformers.utils import is_torchvision_available

        assert is_torchvision_available()


def without_avx512():
    """vLLM takes the kernels of an older processor, whose layouts depend on the thread count."""
    import torch

    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    torch.cpu._is_avx512_supported = lambda: False


def with_cudas_runner():
    """Triton's interpreter runs the V2 runner's kernels, and scheduling is asynchronous again."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: True))
    from vllm.platforms.cpu import CpuPlatform

    adapt = CpuPlatform.check_and_update_config

    def adapted(config):
        adapt(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(adapted)
