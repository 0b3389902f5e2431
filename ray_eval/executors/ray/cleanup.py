"""Clears up after a private Ray, even if its driver is killed outright.

The kernel then ends Ray's main processes, but its agents would call the dead head for a minute,
and its folder would stay. The agents also outlive a shutdown that finds the raylet slow to end.
"""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def on_guard(raylet_pid: int, folder: str) -> Iterator[None]:
    command = [sys.executable, "-P", __file__, str(raylet_pid), folder]
    # In a session of its own, so that a signal to the driver's group spares it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as guard:
        try:
            yield
        finally:
            guard.communicate(b"\n")  # a fork of the driver may hold the pipe open


def _clean_up(raylet_pid: str, folder: str) -> None:
    agents = psutil.Process(int(raylet_pid)).children()
    sys.stdin.readline()  # ends when the driver does, at the latest
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if its id is now another's
            agent.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up(*sys.argv[1:])
