"""Where an evaluation's shards are added up.

Ray ends idle processes while workers hold the CPUs, so each task would start one of its own, which
takes longer than a small evaluation's sums. Those therefore share an actor.
"""

import importlib
from typing import Any

import ray

from ray_eval.corpus.shards import Plan, Shard
from ray_eval.executors.ray.resources import on_node
from ray_eval.steps.assignment import Assignment
from ray_eval.steps.reduce import reduce
from ray_eval.store.store import Row

SMALL_TARGETS = 2**21
_RETRIES = 10


class _Small:
    def __init__(self) -> None:
        importlib.import_module("scipy.special")  # the intervals', ahead of need

    def reduce(self, assignment: Assignment, plan: Plan, record: Row) -> list[Shard]:
        return reduce(assignment, plan, record)


_SmallActor: Any = ray.remote(max_restarts=_RETRIES, max_task_retries=_RETRIES)(_Small)
# It takes no CPU of its own, since the workers may hold them all.
_reduce_large = ray.remote(num_cpus=0, max_retries=_RETRIES)(reduce)


class Reducers:
    def __init__(self) -> None:
        self._actor: Any = None

    def ready_for(self, plan: Plan) -> Any:
        """The remote form of `reduce` for this plan. Asking early starts its process."""
        if plan.targets > SMALL_TARGETS:
            return _reduce_large
        if self._actor is None:
            # Beside the driver, where it keeps no idle node from being given back.
            here = on_node(ray.get_runtime_context().get_node_id())
            self._actor = _SmallActor.options(**here, max_concurrency=4).remote()
        return self._actor.reduce

    def stop(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
