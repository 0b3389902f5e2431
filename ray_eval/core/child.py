"""Keeps an object in a process of its own, so that a library that aborts ends only that one."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from ray_eval.core.errors import EvaluationError

_LOG_TAIL = 4096


class Child:
    """Calls the methods of what `make` returns there. Arguments, results and errors are pickled."""

    def __init__(self, title: str, make: Callable[[], object], files: Sequence[int] = ()) -> None:
        """`title` names it in errors. It inherits the open `files` under the same numbers."""
        self._title = title
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                command_for(serve, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno(), *files],
            )
        self.close = weakref.finalize(self, _end, self._process, self._connection, self._log)
        try:
            self._ask(make)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: object) -> Any:
        """Raises the method's own error, or an EvaluationError if the process has ended."""
        return self._ask((method, arguments))

    def log(self, last_bytes: int = sys.maxsize) -> str:
        """Returns what it has printed."""
        size = os.fstat(self._log.fileno()).st_size
        start = max(size - last_bytes, 0)
        return os.pread(self._log.fileno(), size - start, start).decode(errors="replace")

    def _ask(self, message: object) -> Any:
        with self._lock:
            try:
                self._connection.send(message)
                answer, error = self._connection.recv()
            except (EOFError, ConnectionError):
                raise EvaluationError(self._cause_of_death()) from None
            except BaseException:
                self.close()  # or the next call would get this one's answer
                raise
        if error:
            raise error
        return answer

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return f"{self._title} was killed, which usually means that it ran out of memory."
        if status < 0 and status != -signal.SIGABRT:
            return f"{self._title} crashed ({signal.strsignal(-status)})."
        last_line = self.log(_LOG_TAIL).strip().rpartition("\n")[2].strip()
        return f"{self._title} aborted: {last_line}"


def command_for(function: Callable[[], None], argument: str) -> list[str]:
    """Runs a module's function in a new Python. Multiprocessing would run the user's script."""
    path = [entry for entry in sys.path if isinstance(entry, str)]  # imports ignore the others
    call = f"import {function.__module__} as m; m.{function.__name__}()"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {call}", argument]


def _end(process: subprocess.Popen[bytes], connection: Connection, log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    connection.close()
    log.close()


def serve() -> None:
    """Runs in the child, until the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    connection = Connection(int(sys.argv[1]))
    held = None
    while True:
        try:
            message = connection.recv()
        except EOFError:
            return
        answer = error = None
        try:
            if held is None:
                held = message()
            else:
                method, arguments = message
                answer = getattr(held, method)(*arguments)
        except Exception as raised:
            error = raised
        connection.send((answer, error))
