"""Starts a private Ray, joins a cluster, or leaves alone the Ray that the caller has."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

import ray_eval
from ray_eval.cluster import sweeper
from ray_eval.errors import EvaluationError, InputError, summarize

_OBJECT_STORE_BYTES = 2**28  # it carries only descriptions and tokenizers


@contextmanager
def connected(address: str | None, verbose: bool = False) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    chatter = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.ERROR,
    }
    with (
        # Under `uv run`, Ray would upload this folder and build an environment for each worker.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray prints each worker's death, even with its logs turned off.
        patch.object(ray._private.worker, "_worker_logs_enabled", verbose),
        _joined(address, chatter) if address else _embedded(chatter),
    ):
        if threading.current_thread() is threading.main_thread():
            # Ray's own handler prints a stack trace, and exits as if an evaluation had failed.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield


def own_code() -> dict[str, Any]:
    """The runtime environment in which workers run this copy of the package, and need no other."""
    return {"py_modules": list(ray_eval.__path__), "excludes": ["__pycache__"]}


@contextmanager
def quiet_settings() -> Iterator[dict[str, str]]:
    """Keeps a Ray that is started inside the block on loopback, and from contacting anything.

    Yields more variables, to be set only while its head starts.
    """
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with (
        # Not under TMPDIR, since the path of a socket has at most 107 bytes.
        tempfile.TemporaryDirectory(
            prefix="ray-eval-", dir="/tmp", ignore_cleanup_errors=True
        ) as home,
        environment(settings),
        # This process read the first setting when it imported Ray.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        # Without this file in HOME, the head asks cloud metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield {"HOME": home, "RAY_TMPDIR": home, "PYTHONUSERBASE": site.getuserbase()}
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _embedded(chatter: dict[str, Any]) -> Iterator[None]:
    with quiet_settings() as while_starting, ExitStack() as after_shutdown:
        try:
            raylet_pid = _start(while_starting, chatter)
            after_shutdown.enter_context(sweeper.on_guard(raylet_pid, while_starting["RAY_TMPDIR"]))
            yield
        finally:
            ray.shutdown()


def _start(while_starting: dict[str, str], chatter: dict[str, Any]) -> int:
    """Returns the raylet's process id."""
    real_home = str(Path.home())
    try:
        with environment(while_starting):
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": real_home}},
                **chatter,
            )
    except Exception as error:  # Ray raises a bare one when its fixed 30 seconds are up
        raise EvaluationError(
            f"Ray did not start ({summarize(error)}). If this machine was busy, run the job "
            "again. --verbose shows Ray's log."
        ) from error
    node: Any = ray._private.worker.global_worker.node
    (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    return int(raylet.process.pid)


@contextmanager
def _joined(address: str, chatter: dict[str, Any]) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            "run takes the head's HOST:PORT or 'auto', on a node of the cluster. From outside, "
            "use `ray-eval submit` with the dashboard's URL."
        )
    # A submitted job has brought this package already.
    is_submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        try:
            ray.init(address=address, runtime_env=None if is_submitted else own_code(), **chatter)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot join Ray at {address} ({summarize(error)}). Check the address and "
                "RAY_AUTH_TOKEN."
            ) from None
        yield
    finally:
        ray.shutdown()


@contextmanager
def environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables inside the block. None unsets one."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)
