"""Runs the steps as Ray tasks, and scores on actors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import ray

from ray_eval.core.errors import EvaluationError
from ray_eval.core.progress import Progress
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import declaration, import_engine
from ray_eval.engines.hardware import count_gpus
from ray_eval.executors.in_process import map_here
from ray_eval.executors.local import LocalExecutor
from ray_eval.executors.ray import session
from ray_eval.executors.ray.actors import start_actor
from ray_eval.executors.ray.pools import Spare
from ray_eval.executors.ray.resources import Needs, Resources
from ray_eval.executors.ray.scheduler import Scheduler
from ray_eval.executors.ray.visibility import Landmarks, check_everywhere, check_visible, of_store
from ray_eval.models.cache import CheckpointCache
from ray_eval.spec import engine_options
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.executor import Executor
from ray_eval.steps.workloads import Workload
from ray_eval.store.store import Store

T = TypeVar("T")
U = TypeVar("U")

_RETRIES = 10  # for lost nodes; an exception is not retried
_ONE_CPU = Needs(cpus=1)
_ON_CPU = {"device": "cpu"}


@contextlib.contextmanager
def start_ray(
    job: Job,
    store: Store,
    cache: CheckpointCache,
    progress: Progress,
    first: EngineSpec | None,
    has_little_text: bool,
    verbose: bool,
) -> Iterator[Executor]:
    """`first` is the engine that is likely to be needed first."""
    progress.status("Connecting to Ray" if job.address else "Starting Ray")
    prepare = partial(_import, first) if first and _can_import_early(first) else None
    with contextlib.ExitStack() as stack:
        prepared = stack.enter_context(
            session.connected(job.address, verbose, job.patience, prepare)
        )
        resources = Resources(job, progress)
        landmarks = stack.enter_context(of_store(store, resources))
        executor = RayExecutor(job, store, cache, progress, resources, landmarks, has_little_text)
        stack.callback(executor.close)
        if first:
            executor.warm_up(first, prepared)
        yield executor


def _can_import_early(spec: EngineSpec) -> bool:
    """An import may fix which GPUs a process sees, and Ray has not yet given out any."""
    return spec.device == "cpu" or engine_options.width(spec.options) == count_gpus()


class RayExecutor:
    def __init__(
        self,
        job: Job,
        store: Store,
        cache: CheckpointCache,
        progress: Progress,
        resources: Resources,
        landmarks: Landmarks,
        has_little_text: bool,
    ) -> None:
        self.device: str = resources.device
        self.threads = resources.threads
        self.is_one_machine = resources.is_one_machine
        self._store = store
        self._cache = cache
        self._resources = resources
        self._landmarks = landmarks
        self._has_little_text = has_little_text
        self._scheduler = Scheduler(job, store, cache, progress, resources, landmarks)
        self._here = LocalExecutor(job.model_copy(update=_ON_CPU), store, cache, progress, False)
        self._expected: Workload | None = None

    def close(self) -> None:
        self._scheduler.close()
        self._here.close()

    def warm_up(self, spec: EngineSpec, prepared: session.RuntimeEnv) -> None:
        """On a private Ray, a worker imports the engine before there is work for it."""
        needs = self._resources.worker_needs(engine_options.width(spec.options))
        if self._resources.is_private and self._resources.room_for(needs):
            actor = start_actor(self._store, self._cache, **needs.options, runtime_env=prepared)
            actor.call.remote(partial(_import, spec))
            self._scheduler.spare = Spare(actor, needs, spec)

    def check_room(self, width: int) -> None:
        if self.is_one_machine:  # a cluster may grow, once it is asked for workers
            self._resources.check_room(self._resources.worker_needs(width))

    def check_files(self, evaluations: Sequence[Evaluation]) -> None:
        check_everywhere(self._resources, self._landmarks, evaluations)

    def ask(self, question: Callable[[], T], *, alone: bool = False) -> T:
        spare = self._scheduler.spare
        if spare and (not alone or declaration(spare.spec).wants_own_process):
            with contextlib.suppress(EvaluationError):  # it may have died, so a task tries too
                return cast(T, self._resources.get(spare.actor.call.remote(question), spare.needs))
        self._scheduler.stop_spare()
        # A sliver of a GPU brings the question to a node that has one.
        needs = Needs(gpus=0.01) if self.device == "gpu" else Needs(cpus=0.01)
        self._resources.check_room(needs)
        task = _call_once if alone else _call
        call = task.options(**needs.options).remote({}, question)
        return cast(T, self._resources.get(call, needs))

    def expect(self, workload: Workload) -> None:
        self._expected = workload

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        if not self._resources.is_private:
            self._scheduler.stop_spare()  # it may hold the CPUs that the tasks need
            options: dict[str, Any] = _ONE_CPU.options
        else:
            self._load_ahead()
            if self._has_little_text and len(items) == 1:  # a process takes longer to start
                return map_here(function, items)
            options = {"num_cpus": 0, "resources": {session.TASK_SLOT: 1}}
        task = _call.options(**options)
        shared = ray.put(function)
        calls = [task.remote(self._landmarks, shared, item) for item in items]
        return (self._resources.get(call, _ONE_CPU) for call in calls)

    def score(self, tasks: list[Task], *, more_follow: bool = False) -> None:
        self._expected = None
        # A server is asked from here alone: its key stays here, and it holds no worker's GPU.
        served = [task for task in tasks if task.evaluation.is_served]
        self._scheduler.run([task for task in tasks if task not in served], more_follow)
        if served:
            self._here.score(served)

    def release_workers(self) -> None:
        self._expected = None
        self._scheduler.stop_spare()

    def _load_ahead(self) -> None:
        """This is only for a private Ray, where nobody else could use the GPU meanwhile."""
        spare = self._scheduler.spare
        workload = self._expected
        if spare and workload and not spare.holds:
            needs = self._resources.worker_needs(engine_options.width(workload.spec.options))
            if spare.fits(workload, needs):
                spare.actor.load.remote(workload)  # a failure is met again when its turn comes
                spare.holds = workload


def _import(spec: EngineSpec) -> None:
    import_engine(spec)


def _checked(landmarks: Landmarks, function: Callable[..., T], *arguments: object) -> T:
    check_visible(landmarks)
    return function(*arguments)


_call: Any = ray.remote(max_retries=_RETRIES)(_checked)
_call_once: Any = ray.remote(max_retries=_RETRIES, max_calls=1)(_checked)
