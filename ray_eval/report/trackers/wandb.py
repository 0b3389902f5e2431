"""Logs to Weights & Biases, beside any run that the caller has."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import wandb

from ray_eval.core.patching import replaced
from ray_eval.report.trackers.points import Point, Tracker
from ray_eval.store.store import Store

# Its own step may only rise, and checkpoints come in any order.
_STEP = "global_step"
_SECONDS = 30
# These describe the caller's run. In a sweep or a launch, `init` would even ignore the id we give.
_NOT_OURS = {"sweep_id": None, "launch": False, "fork_from": None, "resume_from": None}
# A process can open a run only once, so all its trackers share the open ones.
_runs: dict[tuple[object, str], Any] = {}


class Wandb(Tracker):
    def __init__(self, store: Store) -> None:
        active = wandb.run
        self._project = os.environ.get("WANDB_PROJECT") or (active and active.project) or "ray-eval"
        self._entity = os.environ.get("WANDB_ENTITY") or (active and active.entity) or None
        self.destination = os.environ.get("WANDB_BASE_URL"), self._entity, self._project
        self._opened: set[tuple[object, str]] = set()

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        identity = wandb.setup(), key  # after a teardown, an older run would drop all in silence
        for step, _, values in points:
            if identity in _runs:
                with contextlib.suppress(wandb.errors.UsageError):  # the caller has ended all runs
                    _runs[identity].log(values | {_STEP: step})
                    continue
            _runs[identity] = self._open(run, key)
            self._opened.add(identity)
            _runs[identity].log(values | {_STEP: step})

    def close(self) -> None:
        while self._opened:
            opened = _runs.pop(self._opened.pop(), None)
            if opened:
                opened.finish()

    def _open(self, run: str, key: str) -> Any:
        waits = {"init_timeout": _SECONDS, "login_timeout": _SECONDS}
        settings = wandb.Settings(console="off", silent=True, x_disable_stats=True, **waits)
        settings.sagemaker_disable = True  # which would replace the id too
        where: Any = {"project": self._project, "entity": self._entity, "id": key, "name": run}
        with contextlib.ExitStack() as undo:
            for name, value in _NOT_OURS.items():
                undo.enter_context(replaced(wandb.setup().settings, name, value))
            opened = wandb.init(
                **where, job_type="eval", resume="allow", reinit="create_new", settings=settings
            )
        # Otherwise the caller's next `init` would return this run, and its metrics would land here.
        with contextlib.suppress(AttributeError):  # W&B does not document this method.
            wandb.setup().remove_active_run(opened)
        if opened.disabled:
            raise RuntimeError("it is disabled, or nobody is logged in")
        opened.define_metric(_STEP, hidden=True)
        opened.define_metric("*", step_metric=_STEP)
        return opened
