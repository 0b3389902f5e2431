"""The Ray actors: workers, which each hold an engine, and the one that adds up shards."""

import importlib
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray.exceptions import RayTaskError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ray_eval.core.errors import InputError
from ray_eval.core.machine import collect_garbage_rarely
from ray_eval.corpus.shards import Plan, Shard
from ray_eval.executors.faults import Failure, failure_of
from ray_eval.executors.ray.resources import Needs, on_node
from ray_eval.executors.ray.visibility import Landmarks, check_visible
from ray_eval.models.cache import CheckpointCache
from ray_eval.steps.assignment import Assignment
from ray_eval.steps.reduce import reduce
from ray_eval.steps.scorer import Scorer
from ray_eval.steps.workloads import Workload
from ray_eval.store.columns import Row
from ray_eval.store.store import Store

T = TypeVar("T")

SHARDS_IN_HAND = 2  # one for the engine, and one that is being read or written
SMALL_TARGETS = 2**21
_REDUCE_RETRIES = 10


class _Actor:
    def __init__(self, store: Store, cache: CheckpointCache) -> None:
        collect_garbage_rarely()
        # An engine's device and its threads belong to the thread that loaded it.
        self._engine_thread = ThreadPoolExecutor(1)
        self._scorer = Scorer(store, cache, self.call)

    def call(self, function: Callable[[], T]) -> T:
        return self._engine_thread.submit(function).result()

    def arrive(self, landmarks: Landmarks) -> str | Failure:
        """Returns the id of its node."""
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


class Placement:
    """Starts and stops workers, each on one node or in a placement group over several."""

    def __init__(self, store: Store, cache: CheckpointCache) -> None:
        self._store = store
        self._cache = cache
        self._groups: dict[Any, Any] = {}

    def start(self, needs: Needs, preferred_node: str | None) -> Any:
        if needs.spans_nodes:
            return self._start_in_group(needs)
        options: dict[str, Any] = dict(needs.options)
        if preferred_node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
                preferred_node, soft=True
            )
        return start_actor(self._store, self._cache, **options)

    def nodes_of_ranks(self, actor: Any) -> set[str]:
        """Returns none for an actor that has no placement group."""
        if actor not in self._groups:
            return set()
        nodes = placement_group_table(self._groups[actor])["bundles_to_node_id"].values()
        return {node for node in nodes if node}

    def stop(self, actor: Any) -> None:
        ray.kill(actor)
        if actor in self._groups:
            remove_placement_group(self._groups.pop(actor))

    def _start_in_group(self, needs: Needs) -> Any:
        """The actor takes no GPU. vLLM finds the group, and starts a rank in each bundle."""
        bundles = [{"GPU": 1.0} for _ in range(int(needs.gpus))]
        bundles[0]["CPU"] = needs.cpus
        group = placement_group(bundles, "PACK")
        beside_first_rank = PlacementGroupSchedulingStrategy(group, 0)
        actor = start_actor(
            self._store, self._cache, num_cpus=needs.cpus, scheduling_strategy=beside_first_rank
        )
        self._groups[actor] = group
        return actor


class _Reducer:
    def __init__(self) -> None:
        importlib.import_module("scipy.special")  # for the intervals, while the engine loads

    def reduce(self, assignment: Assignment, plan: Plan, record: Row) -> list[Shard]:
        return reduce(assignment, plan, record)


_RemoteReducer: Any = ray.remote(max_restarts=_REDUCE_RETRIES, max_task_retries=_REDUCE_RETRIES)(
    _Reducer
)
# It takes no CPU of its own, since the workers may hold them all.
_reduce_large = ray.remote(num_cpus=0, max_retries=_REDUCE_RETRIES)(reduce)


class Reducers:
    """Decides where an evaluation's shards are added up.

    Ray ends idle processes while workers hold the CPUs, so each task would start one of its own,
    which takes longer than a small evaluation's sums. Those therefore share an actor.
    """

    def __init__(self) -> None:
        self._actor: Any = None

    def ready_for(self, plan: Plan) -> Any:
        """Returns the remote form of `reduce` for this plan. Asking early starts its process."""
        if plan.targets > SMALL_TARGETS:
            return _reduce_large
        if self._actor is None:
            # Beside the driver, where it keeps no idle node from being given back.
            here = on_node(ray.get_runtime_context().get_node_id())
            self._actor = _RemoteReducer.options(**here, max_concurrency=4).remote()
        return self._actor.reduce

    def stop(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
