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


class Device(NamedTuple):
    kind: str
    has_bfloat16: bool = True


def count_gpus() -> int:
    return _of_gpus("gpus", lambda cuda: cuda.device_count())


def device_of(kind: str) -> Device:
    """This machine's. NVIDIA's cards have bfloat16 from generation 8, and AMD's count past it."""

    def oldest(cuda: Any) -> int:
        cards = range(cuda.device_count())
        return min((cuda.get_device_capability(card)[0] for card in cards), default=0)

    return Device(kind, kind == "cpu" or not 0 < _of_gpus("gpu-generation", oldest) < 8)


def _of_gpus(name: str, ask: Callable[[Any], int]) -> int:
    """Remembered while they stay as they are, since asking takes the import of torch."""
    if not (files := machine.gpu_files()):
        return 0
    shown = {key: value for key, value in os.environ.items() if key.endswith("VISIBLE_DEVICES")}
    memo = Memo(name, [platform.node(), files, shown, installed_version("torch")])
    if known := memo.read():
        return int(known)
    import torch

    if answer := ask(torch.cuda):  # none may be a fault of the moment
        memo.write(str(answer))
    return answer


def describe_hardware(device: str, threads: int, width: int = 1) -> str:
    if device == "gpu":
        import torch

        return f"{width} × {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
