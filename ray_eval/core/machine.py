"""What this machine, or the container on it, lets this process use."""

import contextlib
import gc
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(allowed or 1, max(quota[0] // quota[1], 1)) if quota else allowed or 1


def free_memory() -> int:
    """In bytes."""
    import psutil

    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    held = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(most - held for most in limit)]))


def gpu_files() -> list[str]:
    """NVIDIA's, AMD's, and that of the Windows Subsystem for Linux. No GPU is without one."""
    names = "nvidia[0-9]*", "kfd", "dxg"
    return sorted(str(file) for name in names for file in Path("/dev").glob(name))


def collect_garbage_rarely() -> None:
    """For a process of our own. Importing torch makes a million objects, and none is garbage."""
    gc.set_threshold(100_000)


def _numbers(*files: str) -> list[int]:
    """Those in the control group's files, or none where it sets no limit."""
    with contextlib.suppress(OSError, ValueError):
        found = [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
        return found if min(found) > 0 else []
    return []
