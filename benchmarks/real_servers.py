"""Starts vLLM's server and llama-server on loopback, for the benchmarks and the tests."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from typing import NamedTuple

import psutil

_VLLM_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_START_SECONDS = 600


class Running(NamedTuple):
    url: str
    process: psutil.Popen

    def cpu_seconds(self):
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(one.cpu_times()[:2]) for one in family)


def vllm_server(model, *flags, port=None):
    line = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    line += ["--dtype", "float32", "--enforce-eager", "--distributed-executor-backend", "uni"]
    return _serving([*line, *flags], port, _QUIET | _VLLM_ON_A_CPU)


def llama_server(programs, file, *flags, port=None):
    return _serving([programs / "llama-server", "--model", file, *flags], port, {})


@contextlib.contextmanager
def _serving(line, port, environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = port or free.getsockname()[1]
    line = [*map(str, line), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = psutil.Popen(
            line, env=os.environ | environment, start_new_session=True, **streams
        )
        try:
            if not _comes_up(process, f"http://127.0.0.1:{port}/health"):
                log.seek(0)
                raise RuntimeError(f"The server did not start:\n{log.read()[-4000:]}")
            yield Running(f"http://127.0.0.1:{port}/v1", process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _comes_up(process, health):
    give_up = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        with contextlib.suppress(OSError), urllib.request.urlopen(health, timeout=5):
            return True
        time.sleep(0.2)
    return False
