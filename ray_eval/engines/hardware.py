"""Counts and names the hardware that a result comes from."""

import os
import platform
import re
from pathlib import Path

from ray_eval.core import machine
from ray_eval.core.fingerprints import Memo
from ray_eval.core.versions import installed_version


def count_gpus() -> int:
    """Remembered while they stay as they are, since asking takes the import of torch."""
    if not (files := machine.gpu_files()):
        return 0
    shown = {name: value for name, value in os.environ.items() if name.endswith("VISIBLE_DEVICES")}
    memo = Memo("gpus", [files, shown, installed_version("torch")])
    if known := memo.read():
        return int(known)
    import torch

    if count := torch.cuda.device_count():  # none may be a fault of the moment
        memo.write(str(count))
    return count


def describe_hardware(device: str, threads: int, width: int = 1) -> str:
    if device == "gpu":
        import torch

        return f"{width} × {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
