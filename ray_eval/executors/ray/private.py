"""Every private name of Ray that this package uses."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
from ray._private import node, ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from ray_eval.core.patching import replaced


@contextmanager
def driver_settings(verbose: bool) -> Iterator[None]:
    with (
        # Under `uv run`, Ray would upload this folder and build an environment for each worker.
        replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray prints each worker's death, even with its logs turned off.
        replaced(worker, "_worker_logs_enabled", verbose),
    ):
        yield


@contextmanager
def rereading_settings() -> Iterator[None]:
    """This process read where to listen when it imported Ray, and keeps the first token it met."""
    with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


class Head:
    """The node that `ray.init` starts. It can be ended even if that call did not return."""

    def __init__(self) -> None:
        self._node: Any = None

    @contextmanager
    def starting(self, verbose: bool, give_up: float) -> Iterator[None]:
        """Leaves out what a private Ray has no use for, and waits past Ray's fixed 30 seconds."""
        get_node: Any = services.get_node
        start_gcs_server: Any = node.Node.start_gcs_server

        def note(started: Any) -> None:
            self._node = started
            start_gcs_server(started)

        def get_node_patiently(*arguments: Any) -> Any:
            while True:
                try:
                    return get_node(*arguments)
                except RuntimeError:
                    if time.monotonic() > give_up or self._raylet().poll() is not None:
                        raise TimeoutError("its node did not come up") from None
                time.sleep(0.05)

        # The autoscaler, the dashboard that sends usage statistics, and the reader of logs.
        unused = ["start_monitor", "start_api_server", *["start_log_monitor"] * (not verbose)]
        with ExitStack() as stack:
            for name in unused:
                stack.enter_context(replaced(node.Node, name, lambda *_, **__: None))
            stack.enter_context(replaced(node.Node, "start_gcs_server", note))
            stack.enter_context(replaced(services, "get_node", get_node_patiently))
            yield

    @property
    def raylet_pid(self) -> int:
        return int(self._raylet().pid)

    def kill(self) -> None:
        """With the agents, which would outlive their raylet by a minute."""
        if not self._node:
            return
        with suppress(KeyError, psutil.NoSuchProcess):  # it has no raylet, or has none any more
            (raylet := psutil.Process(self.raylet_pid)).suspend()
            for child in raylet.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self._node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)

    def _raylet(self) -> Any:
        return self._node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process
