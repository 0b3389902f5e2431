"""The Ray actor that holds one engine."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray.exceptions import RayTaskError

from ray_eval.core.errors import InputError
from ray_eval.core.machine import collect_garbage_rarely
from ray_eval.corpus.shards import Shard
from ray_eval.executors.faults import Failure, failure_of
from ray_eval.executors.ray.visibility import Landmarks, check_visible
from ray_eval.models.cache import CheckpointCache
from ray_eval.steps.assignment import Assignment
from ray_eval.steps.scorer import Scorer
from ray_eval.steps.workloads import Workload
from ray_eval.store.store import Store

T = TypeVar("T")

SHARDS_IN_HAND = 2  # one for the engine, and one that is being read or written


class _Actor:
    def __init__(self, store: Store, cache: CheckpointCache) -> None:
        collect_garbage_rarely()
        # An engine's device and its threads belong to the thread that loaded it.
        self._engine_thread = ThreadPoolExecutor(1)
        self._scorer = Scorer(store, cache, self.call)

    def call(self, function: Callable[[], T]) -> T:
        return self._engine_thread.submit(function).result()

    def arrive(self, landmarks: Landmarks) -> str | Failure:
        """The id of its node."""
        try:
            check_visible(landmarks)
        except InputError as error:
            return Failure("job", str(error))
        return str(ray.get_runtime_context().get_node_id())

    def load(self, workload: Workload, *_awaited: None) -> Failure | bool:
        """Returns whether its engine could take other weights."""
        return _attempt(lambda: self._scorer.load(workload)) or self._scorer.can_swap

    def score(self, assignment: Assignment, shard: Shard, one_by_one: bool) -> Failure | None:
        return _attempt(lambda: self._scorer.score(assignment, shard, one_by_one))


# The scheduler replaces a worker itself, so that it knows what was lost.
_Remote: Any = ray.remote(max_restarts=0, max_task_retries=0)(_Actor)


def start_actor(store: Store, cache: CheckpointCache, **options: Any) -> Any:
    return _Remote.options(**options, max_concurrency=SHARDS_IN_HAND).remote(store, cache)


def _attempt(step: Callable[[], None]) -> Failure | None:
    try:
        step()
    except Exception as error:
        traceback.print_exception(error)  # to the worker's log, which --verbose shows
        return failure_of(error.cause if isinstance(error, RayTaskError) else error)
    return None
