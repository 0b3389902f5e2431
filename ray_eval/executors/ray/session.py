"""Starts a private Ray, joins a cluster, or leaves alone the Ray that the caller has."""

import logging
import os
import secrets
import site
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from ray_eval.core import machine
from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.patching import environment, exit_on_sigterm, keeping_signal_handlers
from ray_eval.engines.hardware import count_gpus
from ray_eval.executors.ray import cleanup, early_worker, private

TASK_SLOT = "ray-eval-task"
"""A private Ray has one for each core, so that tasks can run while a worker holds the CPUs."""

_OBJECT_STORE_BYTES = 2**28  # it carries only descriptions and tokenizers
_START_TRIES = 3

Prepare = Callable[[], object] | None
RuntimeEnv = dict[str, str]


@contextmanager
def connected(
    address: str | None, verbose: bool = False, patience: float = 0, prepare: Prepare = None
) -> Iterator[RuntimeEnv]:
    """While a private Ray starts, a process calls `prepare`. Yields what makes it an actor's."""
    if ray.is_initialized():
        _check_is_at(address)
        yield {}
        return
    with ExitStack() as stack:
        stack.enter_context(keeping_signal_handlers())
        stack.enter_context(private.driver_settings(verbose))
        if address:
            stack.enter_context(_joined(address, verbose))
            prepared = {}
        else:
            prepared = stack.enter_context(_private(verbose, patience, prepare))
        # Ray's own handler prints a stack trace, and exits as if an evaluation had failed.
        exit_on_sigterm()
        yield prepared


def _log_options(verbose: bool) -> dict[str, Any]:
    return {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}


def _check_is_at(address: str | None) -> None:
    """A process has one Ray, so the job would otherwise run on another cluster than it names."""
    own = str(ray.get_runtime_context().gcs_address)
    if address is None or address in ("auto", own):
        return
    host, _, port = address.rpartition(":")
    own_host, _, own_port = own.rpartition(":")
    with suppress(OSError):
        ip = socket.gethostbyname(host)
        is_here = ip.startswith("127.") and own_host == ray.util.get_node_ip_address()
        if port == own_port and (ip == own_host or is_here):
            return
    raise InputError(
        f"This program has already started Ray at {own}, so it cannot join another cluster. Call "
        "ray.shutdown() first, or remove the job's 'address'."
    )


def own_code() -> dict[str, Any]:
    """Returns a runtime environment in which workers run this copy of the package."""
    return {"py_modules": [str(Path(__file__).parents[2])], "excludes": ["__pycache__"]}


@contextmanager
def quiet_settings() -> Iterator[dict[str, str]]:
    """Keeps a Ray that is started inside the block on loopback, and from contacting anything.

    Yields more variables, to be set only while its head starts.
    """
    obstacle = private.obstacle_to_starting()
    if obstacle:
        raise InputError(f"{obstacle}.")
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
        ExitStack() as afterwards,
        environment(settings),
        private.rereading_settings(),
    ):
        afterwards.callback(private.reread_variables)
        # Without this file in HOME, the head asks cloud metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, "RAY_TMPDIR": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _private(verbose: bool, patience: float, prepare: Prepare) -> Iterator[RuntimeEnv]:
    """Ray's processes give each other fixed times to answer, so a start may take several tries."""
    give_up = time.monotonic() + max(patience, 30)
    with ExitStack() as running:
        for tries in range(1, _START_TRIES + 1):
            try:
                prepared = running.enter_context(_started(verbose, give_up, prepare))
                break
            except Exception as error:  # Ray raises a bare one
                if tries == _START_TRIES or time.monotonic() > give_up:
                    raise EvaluationError(
                        f"Ray did not start ({summarize(error)}). If this machine was busy, run "
                        "the job again, or raise 'patience'. --verbose shows Ray's log."
                    ) from error
        yield prepared


@contextmanager
def _started(verbose: bool, give_up: float, prepare: Prepare) -> Iterator[RuntimeEnv]:
    real_home = str(Path.home())
    with quiet_settings() as while_starting, ExitStack() as end:
        folder = while_starting["RAY_TMPDIR"]
        marks = end.enter_context(cleanup.guarded(folder))
        prepared = {}
        if prepare and private.allows_early_worker():
            prepared = end.enter_context(early_worker.started(prepare, folder, marks))
        end.callback(ray.shutdown)  # also if the start fails or is interrupted
        with (
            environment(while_starting),
            private.starting_head(marks, verbose, give_up),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=machine.cores(),
                num_gpus=count_gpus(),
                resources={TASK_SLOT: machine.cores()},
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": real_home}},
                **_log_options(verbose),
            )
        yield prepared


@contextmanager
def _joined(address: str, verbose: bool) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            "run takes the head's HOST:PORT or 'auto', on a node of the cluster. From outside, "
            "use `ray-eval submit` with the dashboard's URL."
        )
    # A submitted job has brought this package already.
    is_submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    runtime_env = None if is_submitted else own_code()
    try:
        try:
            ray.init(address=address, runtime_env=runtime_env, **_log_options(verbose))
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot join Ray at {address} ({summarize(error)}). Check the address and "
                "RAY_AUTH_TOKEN."
            ) from None
        yield
    finally:
        ray.shutdown()
