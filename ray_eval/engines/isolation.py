"""Lets an engine run in its caller's process as in a fresh one, and restores its settings."""

import gc
import os
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from ray_eval.core.patching import keeping_signal_handlers

_ONE_AT_A_TIME = threading.RLock()  # these settings belong to the whole process


@contextmanager
def isolated() -> Iterator[None]:
    with _ONE_AT_A_TIME, keeping_signal_handlers(), ExitStack() as undo:
        _keep_state(undo)
        with usual_defaults(), exact_products():
            yield


@contextmanager
def keeping_random_state(gpus: Iterable[int]) -> Iterator[None]:
    with ExitStack() as undo, torch.random.fork_rng(devices=list(gpus)):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def usual_defaults() -> Iterator[None]:
    """Suspends a script's default dtype, default device and autocast, which change losses."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        for device in "cpu", "cuda":
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def exact_products() -> Iterator[None]:
    """Keeps products of float32 matrices from being rounded to TF32 or bfloat16."""
    backends: Any = torch.backends
    products = backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as undo:
        if any(one.fp32_precision in ("tf32", "bf16") for one in products):
            for one in products:
                # One that follows the global setting must go on following it.
                follows = one.fp32_precision == backends.fp32_precision
                undo.callback(
                    setattr, one, "fp32_precision", "none" if follows else one.fp32_precision
                )
                one.fp32_precision = "ieee"
            # torch keeps an older flag too, and raises in code that reads it while they disagree.
            # Only now can it be read, however the caller has mixed the two.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def _keep_state(undo: ExitStack) -> None:
    undo.callback(_restore_environment, dict(os.environ))
    undo.callback(_restore_threads, torch.get_num_threads())
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    undo.enter_context(keeping_random_state(gpus))
    shares = {gpu: torch.cuda.get_per_process_memory_fraction(gpu) for gpu in gpus}
    undo.callback(_give_back_gpus, shares)


def _restore_threads(threads: int) -> None:
    # The function is looked up now, because vLLM on a CPU disables it, and must not be bypassed.
    torch.set_num_threads(threads)


def _give_back_gpus(shares: dict[int, float]) -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        with suppress(RuntimeError):  # the GPU has had a fault, which has been reported
            torch.cuda.empty_cache()
            for gpu in range(torch.cuda.device_count()):
                torch.cuda.set_per_process_memory_fraction(shares.get(gpu, 1.0), gpu)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
