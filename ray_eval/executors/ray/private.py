"""Every private name of Ray that this package uses."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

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
    """Makes Ray forget where to listen, which it read on import, and the first token it met."""
    with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def starting_head(variables: Mapping[str, str], verbose: bool, give_up: float) -> Iterator[None]:
    """Changes how `ray.init` starts a node inside the block.

    The node's processes get `variables`, which no other child of this process does. Those that a
    private Ray has no use for are left out. And the wait for the node lasts until `give_up`, where
    Ray's own ends after 30 seconds.
    """
    start_ray_process: Any = services.start_ray_process
    get_node: Any = services.get_node
    processes = []

    def start_with_variables(*arguments: Any, env_updates: Any = None, **options: Any) -> Any:
        env_updates = {**(env_updates or {}), **variables}
        started = start_ray_process(*arguments, env_updates=env_updates, **options)
        processes.append(started.process)
        return started

    def get_node_patiently(*arguments: Any) -> Any:
        while True:
            try:
                return get_node(*arguments)
            except RuntimeError:
                has_died = any(process.poll() is not None for process in processes)
                if has_died or time.monotonic() > give_up:
                    raise TimeoutError("its node did not come up") from None
            time.sleep(0.05)

    # These start the autoscaler, and the dashboard that sends usage statistics.
    unused = ["start_monitor", "start_api_server"]
    if not verbose:
        unused.append("start_log_monitor")
    with ExitStack() as stack:
        for name in unused:
            stack.enter_context(replaced(node.Node, name, lambda *_, **__: None))
        stack.enter_context(replaced(services, "start_ray_process", start_with_variables))
        stack.enter_context(replaced(services, "get_node", get_node_patiently))
        yield
