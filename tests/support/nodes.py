"""A Ray of several nodes on loopback, with the product's quiet settings."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from ray_eval.core.patching import environment
from ray_eval.executors.ray import session
from tests.support.processes import wait_until

# So that a lost node is noticed in seconds.
_IMPATIENT = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "4",
    "RAY_metrics_report_interval_ms": "500",
}
# A dashboard starts a dozen processes at once, on cores that other tests are using.
_PATIENT = {
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "150",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "150",
}


# Below the ports that the kernel hands out, one of which any process could be given before the
# server that it was meant for is up. Each lane of tests has its own.
_LANE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw2").removeprefix("gw"))
_PORTS = itertools.count(21_000 + 1000 * _LANE)


def free_port():
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def get(url):
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    return urllib.request.urlopen(urllib.request.Request(url, headers=token))


def end(process):
    """Kills a process that a test started, and all below it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    def __init__(self, folder, settings, bin_folder):
        self.folder, self._nodes = folder, []
        self._environment = settings | {"PATH": f"{bin_folder}:{os.environ['PATH']}"}
        self.port, self.dashboard_port, self.metrics_port = free_port(), free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"

    def add(self, cpus=1, gpus=0, *, through=()):
        """The GPUs are only numbers to Ray."""
        return self.launch(
            *through, sys.executable, "-m", "tests.support.node", self.address, cpus, gpus
        )

    def launch(self, *line):
        """Each node has a cache of its own."""
        name = f"node-{len(self._nodes)}"
        own = {
            "XDG_CACHE_HOME": str(self.folder / name),
            "TEST_NODE": name,
            "PYTHONUNBUFFERED": "1",
        }
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            node = psutil.Popen(
                list(map(str, line)),
                env=os.environ | self._environment | own,
                cwd=self.folder,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        node.label = name
        self._nodes.append(node)
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def stop(self):
        for node in reversed(self._nodes):
            if node.poll() is not None:  # pytest shows it if a test fails
                print((self.folder / f"{node.label}.log").read_text())
            end(node)


@contextlib.contextmanager
def cluster(folder, cpus=1, *, dashboard=False, bin_folder=Path(sys.executable).parent):
    with session.quiet_settings() as quiet:
        started = Cluster(folder, quiet | (_PATIENT if dashboard else _IMPATIENT), bin_folder)
        head = ["--head", f"--port={started.port}", f"--metrics-export-port={started.metrics_port}"]
        head += [f"--include-dashboard={dashboard}", f"--dashboard-port={started.dashboard_port}"]
        head += ["--dashboard-host=127.0.0.1", f"--ray-client-server-port={free_port()}"]
        head += [f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={10**8}"]
        head += [
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        try:
            started.launch(
                bin_folder / "python", "-m", "ray.scripts.scripts", "start", "--block", *head
            )
            with environment({"RAY_TMPDIR": quiet["RAY_TMPDIR"]}):
                yield started
        finally:
            started.stop()
