"""Runs the command in a process of its own, and keeps track of all that it starts."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil


def wait_until(condition, seconds=180):
    """The limit only keeps a broken test from hanging."""
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.05)
    return found


class Run:
    def __init__(self, process):
        self.process, self._family = process, set()

    def is_running(self):
        time.sleep(0.2)
        return self.process.poll() is None

    def family(self):
        with contextlib.suppress(psutil.Error):
            self._family |= {self.process, *self.process.children(recursive=True)}
        return self._family

    def living(self):
        def is_alive(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        return [process for process in self._family if is_alive(process)]


@contextlib.contextmanager
def command(*arguments, cwd, env=None, module="ray_eval"):
    """After the block, the run has `status`, `stdout`, `stderr` and `survivors`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        line = [sys.executable, "-m", module, *map(str, arguments)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        run = Run(
            psutil.Popen(
                line, cwd=cwd, env=os.environ | (env or {}), start_new_session=True, **streams
            )
        )
        try:
            yield run
            wait_until(lambda: run.family() and not run.is_running(), seconds=600)
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not run.living(), seconds=30)
        finally:
            run.family()
            run.survivors = run.living()
            for process in run.survivors:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        stdout.seek(0)
        stderr.seek(0)
        run.status, run.stdout, run.stderr = run.process.poll(), stdout.read(), stderr.read()
