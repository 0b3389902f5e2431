"""A process that imports an engine while a private Ray starts, and then becomes its first worker.

Ray can start no worker until its node is up. So it is given a stand-in for Python to start, which
hands its arguments and its environment to this process.
"""

import contextlib
import os
import pickle
import runpy
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Listener
from pathlib import Path

_THIS_FILE = sys.executable, "-P", __file__


@contextlib.contextmanager
def started(
    prepare: Callable[[], object], folder: str, variables: dict[str, str]
) -> Iterator[dict[str, str]]:
    """Yields the runtime environment of the actor that is to have it. `folder` must be private."""
    Path(folder, "prepare").write_bytes(pickle.dumps(prepare))
    with subprocess.Popen(
        [*_THIS_FILE, "early", folder],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,  # Ray may signal a worker's whole group
    ) as process:
        # Ray would take it for alive until its status has been collected.
        threading.Thread(target=process.wait, daemon=True).start()
        try:
            yield {"py_executable": shlex.join([*_THIS_FILE, "stand-in", folder])}
        finally:
            process.kill()


def _early(folder: str) -> None:
    threading.Thread(target=_end_with_driver, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with Listener(f"{folder}/early") as listener:
        from ray_eval.core.machine import collect_garbage_rarely

        collect_garbage_rarely()
        pickle.loads(Path(folder, "prepare").read_bytes())()
        stand_in = listener.accept()
    sys.argv, environment = stand_in.recv()
    stand_in.send("taken")
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with_driver(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def _stand_in(folder: str, *arguments: str) -> None:
    try:
        early = Client(f"{folder}/early")
        early.send((list(arguments), dict(os.environ)))
        early.recv()
    except (OSError, EOFError):  # it has failed, or is another worker already
        os.execv(sys.executable, [sys.executable, *arguments])
    early.poll(None)  # Ray watches the process that it started, so the two end together


if __name__ == "__main__":
    _, role, *rest = sys.argv
    if role == "early":
        _early(*rest)
    else:
        _stand_in(*rest)
