"""Ends every process of a private Ray and removes its folder, even if the driver is killed.

The kernel ends Ray's main processes with the driver. Its agents and workers are left to notice
that by themselves, which takes a minute, or for ever if one is stuck. So a guard process, which
runs this file, kills them. It knows them by a variable that they inherit, because a process whose
parent has died is no longer anyone's descendant.
"""

import contextlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

_MARK = "RAY_EVAL_RAY_FOLDER"
_PATIENCE_SECONDS = 60  # a process that is stuck in a device's driver cannot be killed


@contextlib.contextmanager
def guarded(folder: str) -> Iterator[dict[str, str]]:
    """Yields environment variables. No process that was started with them outlives the block."""
    command = [sys.executable, "-P", __file__, folder]
    # In a session of its own, so that a signal to the driver's group spares it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as guard:
        try:
            # Without SPT_NOENV, a process that sets its title overwrites its environment.
            yield {_MARK: folder, "SPT_NOENV": "1"}
        finally:
            guard.communicate(b"\n")  # a fork of the driver may hold the pipe open


def _guard(folder: str) -> None:
    sys.stdin.readline()  # returns when the driver ends, at the latest
    give_up = time.monotonic() + _PATIENCE_SECONDS
    alive: set[psutil.Process] = set()
    empty_scans = 0
    # One empty scan is too few: a process shows no environment while it starts another program.
    while empty_scans < 2 and time.monotonic() < give_up:
        alive = {process for process in alive | _marked(folder) if _kill(process)}
        empty_scans = 0 if alive else empty_scans + 1
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def _marked(folder: str) -> set[psutil.Process]:
    guard_started = psutil.Process().create_time()
    marked = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
            if process.create_time() >= guard_started and process.environ().get(_MARK) == folder:
                marked.add(process)
    return marked


def _kill(process: psutil.Process) -> bool:
    """Returns whether it was still alive."""
    try:
        is_alive = bool(process.status() != psutil.STATUS_ZOMBIE)
        process.kill()
    except psutil.NoSuchProcess:  # also if another process now has its id
        return False
    return is_alive


if __name__ == "__main__":
    _guard(sys.argv[1])
