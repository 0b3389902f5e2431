"""Every private name of Ray that this package uses.

A private Ray is started only with those that keep it quiet. Any other may be gone.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from ray_eval.core.patching import find, replaced_if_found

# Ray has no promise to stay on loopback, so each release is read before it is added here and in
# pyproject.toml. Until 2.58 it could take other devices for TPUs and ask a metadata address.
QUIET_RELEASES = ("2.58", "2.59", "2.60", "2.61")

_LISTENS_OUTWARD = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
# Under `uv run`, Ray would upload this folder and build an environment for each worker.
_FOLLOWS_UV = "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_TOKEN_LOADER = "ray._raylet:AuthenticationTokenLoader"
# Ray prints each worker's death, even with its logs turned off.
_PRINTS_DEATHS = "ray._private.worker:_worker_logs_enabled"
_START_PROCESS = "ray._private.services:start_ray_process"
_GET_NODE = "ray._private.services:get_node"
_START_AUTOSCALER = "ray._private.node:Node.start_monitor"
_START_DASHBOARD = "ray._private.node:Node.start_api_server"
_START_LOG_READER = "ray._private.node:Node.start_log_monitor"

_FOR_QUIET = (
    _LISTENS_OUTWARD,
    _FOLLOWS_UV,
    f"{_TOKEN_LOADER}.instance",
    f"{_TOKEN_LOADER}.reset_cache",
)


def obstacle_to_starting() -> str | None:
    """Says why the installed Ray might listen outward or contact something, if it might."""
    if _release() in QUIET_RELEASES and all(find(name) is not None for name in _FOR_QUIET):
        return None
    return (
        f"Ray {ray.__version__} cannot be kept off the network. Install a release from "
        f"{QUIET_RELEASES[0]} to {QUIET_RELEASES[-1]}, or start a cluster and give its address"
    )


def allows_early_worker() -> bool:
    """Ray 2.58 reads a worker's variables as it is imported, before an early worker has them."""
    return _release() == "2.61"


def _release() -> str:
    return ".".join(ray.__version__.split(".")[:2])


@contextmanager
def driver_settings(verbose: bool) -> Iterator[None]:
    with replaced_if_found(_FOLLOWS_UV, False), replaced_if_found(_PRINTS_DEATHS, verbose):
        yield


def reread_variables() -> None:
    """Before 2.61 Ray sends a token only if its variables said so when it was imported."""
    if _release() < "2.61":
        ray._config.initialize("")


@contextmanager
def rereading_settings() -> Iterator[None]:
    """Makes Ray forget where to listen, which it read on import, and the first token it met."""
    tokens = find(_TOKEN_LOADER).instance()
    with replaced_if_found(_LISTENS_OUTWARD, False):
        reread_variables()
        tokens.reset_cache()
        try:
            yield
        finally:
            tokens.reset_cache()


@contextmanager
def starting_head(variables: Mapping[str, str], verbose: bool, give_up: float) -> Iterator[None]:
    """Changes how `ray.init` starts a node inside the block.

    The node's processes get `variables`, which no other child of this process does. Those that a
    private Ray has no use for are left out. And the wait for the node lasts until `give_up`, where
    Ray's own ends after 30 seconds.
    """
    start_ray_process = find(_START_PROCESS)
    get_node = find(_GET_NODE)
    processes = []

    def start_with_variables(*arguments: Any, env_updates: Any = None, **options: Any) -> Any:
        env_updates = {**(env_updates or {}), **variables}
        started = start_ray_process(*arguments, env_updates=env_updates, **options)
        processes.append(started.process)
        return started

    def get_node_patiently(*arguments: Any, **options: Any) -> Any:
        while True:
            try:
                return get_node(*arguments, **options)
            except RuntimeError:
                has_died = any(process.poll() is not None for process in processes)
                if has_died or time.monotonic() > give_up:
                    raise TimeoutError("its node did not come up") from None
            time.sleep(0.05)

    unused = [_START_AUTOSCALER, _START_DASHBOARD]
    if not verbose:
        unused.append(_START_LOG_READER)
    with ExitStack() as stack:
        for name in unused:
            stack.enter_context(replaced_if_found(name, lambda *_, **__: None))
        stack.enter_context(replaced_if_found(_START_PROCESS, start_with_variables))
        stack.enter_context(replaced_if_found(_GET_NODE, get_node_patiently))
        yield
