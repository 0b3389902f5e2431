"""The Ray actor that holds one engine."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal, NamedTuple

import ray

from ray_eval.assignment import Assignment, BadScores
from ray_eval.choosing import Versions, versions_here
from ray_eval.cluster.visibility import Landmarks, check_visible
from ray_eval.engines.base import Engine, EngineSpec, is_out_of_memory
from ray_eval.errors import EvaluationError, InputError, summarize
from ray_eval.files import Location
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import Converted, Source, size_on_disk, weight_bytes
from ray_eval.scoring import Scorer
from ray_eval.shards import Shard
from ray_eval.store.store import Store, StoreError


class Failure(NamedTuple):
    """An error as a plain value: unpickling the engine's own would load torch in the driver."""

    kind: Literal["crash", "hang", "memory", "scores", "job"]
    """`job` is one that no other worker would escape."""
    message: str


class Worker:
    def __init__(self) -> None:
        self._engine: Engine | None = None
        # An engine's device and its threads belong to the thread that loaded it.
        self._engine_thread = ThreadPoolExecutor(1)

    def arrive(self, landmarks: Landmarks) -> str | Failure:
        """The id of its node."""
        try:
            check_visible(landmarks)
        except InputError as error:
            return Failure("job", str(error))
        return str(ray.get_runtime_context().get_node_id())

    def load(
        self,
        load_engine: Callable[[EngineSpec], Engine],
        spec: EngineSpec,
        weights: Source,
        versions: Versions,
        store: Store,
        cache: CheckpointCache,
    ) -> Failure | bool:
        """Starts the engine, or gives it new weights. Returns whether it could take others."""
        try:
            if (here := versions_here().get(spec.engine)) != versions:
                raise EvaluationError(
                    f"one node has {here} and another {versions}. Install the same on all."
                )
            with cache.hold(weights) as (model, revision):
                spec = replace(spec, model=model, revision=revision)
                size = (
                    weight_bytes(Location(model).files())
                    if isinstance(weights, Converted)
                    else None
                )
                if self._engine:
                    self._engine_thread.submit(self._engine.swap, spec).result()
                else:
                    self._engine = self._engine_thread.submit(load_engine, spec).result()
        except Exception as error:
            return _failure(error)
        size = spec.own.weight_bytes if spec.own else size or size_on_disk(weights)
        self._scorer = Scorer(self._engine, self._engine_thread, store, size)
        return self._engine.can_swap

    def score(self, assignment: Assignment, shard: Shard, one_by_one: bool) -> Failure | None:
        try:
            self._scorer.score(assignment, shard, one_by_one)
        except Exception as error:
            return _failure(error)
        return None


def _failure(error: Exception) -> Failure:
    traceback.print_exception(error)  # to the worker's log, which --verbose shows
    if isinstance(error, StoreError):
        return Failure("job", str(error))
    if isinstance(error, BadScores):
        return Failure("scores", str(error))
    return Failure("memory" if is_out_of_memory(error) else "crash", summarize(error))
