"""Counts and names the hardware that a result comes from."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ray_eval.core import machine
from ray_eval.core.fingerprints import Memo
from ray_eval.core.versions import installed_version

_FIRST_WITH_BFLOAT16 = 8  # of NVIDIA's generations. AMD's all count as later ones


class Device(NamedTuple):
    kind: str
    has_bfloat16: bool = True


def count_gpus() -> int:
    return _ask_cuda("gpus", lambda cuda: cuda.device_count())


def device_of(kind: str) -> Device:
    """Describes this machine's CPU, or its oldest GPU."""
    if kind == "cpu":
        return Device(kind)
    generation = _ask_cuda("gpu-generation", _oldest_generation)
    return Device(kind, has_bfloat16=generation == 0 or generation >= _FIRST_WITH_BFLOAT16)


def describe_hardware(device: str, threads: int, width: int = 1) -> str:
    if device == "gpu":
        import torch

        return f"{width} × {torch.cuda.get_device_name()}"
    unit = "threads" if threads > 1 else "thread"
    return f"{_processor_name()}, {threads} {unit}"


def _oldest_generation(cuda: Any) -> int:
    generations = [cuda.get_device_capability(gpu)[0] for gpu in range(cuda.device_count())]
    return int(min(generations, default=0))


def _ask_cuda(name: str, ask: Callable[[Any], int]) -> int:
    """Remembers the answer until the GPUs change, since asking means importing torch."""
    files = machine.gpu_files()
    if not files:
        return 0
    visible = {key: value for key, value in os.environ.items() if key.endswith("VISIBLE_DEVICES")}
    memo = Memo(name, [platform.node(), files, visible, installed_version("torch")])
    remembered = memo.read()
    if remembered:
        return int(remembered)
    import torch

    answer = ask(torch.cuda)
    if answer:  # finding no GPU may be a passing fault
        memo.write(str(answer))
    return answer


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.machine()
