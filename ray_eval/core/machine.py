"""What this machine, or the container on it, lets this process use."""

import contextlib
import gc
import os
import socket
from pathlib import Path
from typing import NamedTuple

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = (len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()) or 1
    limit = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not limit:
        return allowed
    quota, period = limit
    return min(allowed, max(quota // period, 1))


def free_memory() -> int:
    """Returns the bytes that this process could still take."""
    import psutil

    available = int(psutil.virtual_memory().available)
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    if not limit:
        return available
    return min(available, limit[0] - int(psutil.Process().memory_info().rss))


def gpu_files() -> list[str]:
    """Lists the device files of NVIDIA, AMD and WSL. No GPU is usable without one of them."""
    names = "nvidia[0-9]*", "kfd", "dxg"
    return sorted(str(file) for name in names for file in Path("/dev").glob(name))


class Process(NamedTuple):
    """Names a process, so that another can tell whether it still runs."""

    host: str
    namespace: str
    """Tells this boot and this container from others, in which its id means something else."""
    pid: int
    started: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_here(self) -> bool:
        return bool(self.namespace) and self.namespace == _namespace()

    @property
    def is_running(self) -> bool:
        """The time of its start tells it from a later process with its id."""
        return _start_of(self.pid) == self.started


def this_process() -> Process:
    return Process(socket.gethostname(), _namespace(), os.getpid(), _start_of(os.getpid()))


def _namespace() -> str:
    """It is empty without /proc. It has the user, from whom others' processes may be hidden."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    return ""


def _start_of(pid: int) -> str:
    """Returns the clock ticks since the boot, which outlast a change of the time of day."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    return ""


def collect_garbage_rarely() -> None:
    """Speeds up importing torch, which makes a million objects. Call it only in our processes."""
    gc.set_threshold(100_000)


def _numbers(*files: str) -> list[int]:
    """Reads the numbers in the control group's files. There are none if it sets no limit."""
    with contextlib.suppress(OSError, ValueError):
        found = [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
        return found if min(found) > 0 else []
    return []
