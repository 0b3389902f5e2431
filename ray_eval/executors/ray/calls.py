"""Remote calls that are under way, each with what to do when it ends."""

from collections.abc import Callable
from typing import Any

import ray

from ray_eval.core.errors import summarize
from ray_eval.executors.faults import Failure
from ray_eval.store.files import StoreError


class Calls:
    def __init__(self) -> None:
        self._pending: dict[Any, Callable[[Any], None]] = {}

    def when_done(self, call: Any, then: Callable[[Any], None]) -> None:
        """`then` gets the call's result, or a Failure."""
        self._pending[call] = then

    def attend(self, timeout: float) -> None:
        """Waits for a call to end, and deals with all that have."""
        calls = list(self._pending)
        ended, _ = ray.wait(calls, timeout=timeout)
        if ended:
            ended, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        for call in ended:
            then = self._pending.pop(call)
            then(_outcome(call))


def _outcome(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.OutOfMemoryError:
        return Failure("memory", "its node ran out of memory")
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, StoreError):
            return Failure("job", str(error.cause))
        return Failure("crash", summarize(error.cause))
    except ray.exceptions.RayError as error:
        return Failure("crash", f"its process ended ({type(error).__name__})")
