"""Names the hardware and the libraries that a result comes from."""

import platform
import re
from importlib import metadata
from pathlib import Path


def describe_hardware(device: str, threads: int, width: int = 1) -> str:
    if device == "gpu":
        import torch

        return f"{width} × {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def installed_version(*distributions: str) -> str | None:
    """The version of the first of them that is installed."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
