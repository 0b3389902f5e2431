"""Runs the steps in the calling process, and the engine in the calling thread."""

import gc
import logging
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from ray_eval.core import machine
from ray_eval.core.errors import InputError
from ray_eval.core.progress import Progress
from ray_eval.corpus.shards import Shard
from ray_eval.engines.hardware import count_gpus
from ray_eval.executors import faults, sizing
from ray_eval.executors.faults import Failure
from ray_eval.executors.in_process import as_evaluation_error, map_beside, map_here
from ray_eval.executors.one_question import ask_alone
from ray_eval.models.cache import CheckpointCache
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.reduce import reduce
from ray_eval.steps.scorer import Scorer
from ray_eval.steps.workloads import Workload, workloads_of
from ray_eval.store.store import Store

T = TypeVar("T")
U = TypeVar("U")


class LocalExecutor:
    is_one_machine = True

    def __init__(
        self, job: Job, store: Store, cache: CheckpointCache, progress: Progress, verbose: bool
    ) -> None:
        self._progress = progress
        self._verbose = verbose
        self.device = sizing.device_here(job)
        self.threads = sizing.worker_threads(job, self.device, [machine.cores()])
        self._scorer = Scorer(store, cache)
        self._isolation = ExitStack()
        self._is_isolated = False
        self._has_loaded = False
        self._expected: Workload | None = None
        self._loaded: Workload | None = None

    def close(self) -> None:
        with self._isolation:
            self._unload()

    def check_room(self, width: int) -> None:
        if self.device == "gpu" and width > count_gpus():
            gpus = "1 GPU" if width == 1 else f"{width} GPUs"
            raise InputError(
                f"The job needs a node with {gpus}, and the largest has {count_gpus()}. "
                f"{sizing.TOO_SMALL}"
            )

    def check_files(self, evaluations: Sequence[Evaluation]) -> None:
        """There is no other node."""

    def ask(self, question: Callable[[], T], *, alone: bool = False) -> T:
        if alone:
            return ask_alone(question, self._verbose)
        with as_evaluation_error(), self._quietly():
            self._isolate()
            return question()

    def expect(self, workload: Workload) -> None:
        self._expected = workload

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        if self._expected:
            return map_beside(function, items, self._load_ahead)
        return map_here(function, items)

    def score(self, tasks: list[Task], *, more_follow: bool = False) -> None:
        self._expected = None
        evaluations = [task.evaluation for task in tasks]
        for workload, indices in workloads_of(evaluations, self.device, self.threads):
            self._score_all(workload, [tasks[index] for index in indices])
        if not more_follow:
            self._unload()
        self._progress.workers(0, loading=0, waiting=0)

    def release_workers(self) -> None:
        self._expected = None
        self._unload()
        self._progress.workers(0, loading=0, waiting=0)

    def _score_all(self, workload: Workload, tasks: list[Task]) -> None:
        is_ready = False
        for task in tasks:
            shards: deque[Shard] = deque()
            while not task.is_over:
                if not task.left:
                    lost = self._attempt(partial(reduce, task.assignment, task.plan, task.record()))
                    faults.after_reducing(task, lost, self._progress)
                elif not is_ready:
                    is_ready = self._load(workload, tasks)
                else:
                    shards = shards or deque(sorted(task.left))
                    workload = self._score(workload, task, shards[0])
                    is_ready = self._loaded is not None
                    if shards[0] not in task.left:
                        shards.popleft()

    def _score(self, workload: Workload, task: Task, shard: Shard) -> Workload:
        """Tries once. Returns the workload to go on with."""
        is_last_try = task.tries[shard] + 1 >= faults.MAX_TRIES
        failure = self._attempt(partial(self._scorer.score, task.assignment, shard, is_last_try))
        if not failure:
            task.left.remove(shard)
            self._progress.advance(shard.targets)
            self._progress.workers(1, loading=0, waiting=0)
            return workload
        if failure.kind == "scores":
            faults.fail(task, failure.message, self._progress)
            return workload
        self._unload()  # it may be broken
        halvings = workload.spec.halvings
        if failure.kind == "memory" and halvings < faults.MAX_HALVINGS:
            self._progress.note(faults.tried_again(workload, faults.HALVED))
            return workload.halved(halvings + 1)
        error = faults.use_try(task, shard, failure)
        if error:
            faults.fail(task, error, self._progress)
        else:
            self._progress.note(faults.tried_again(workload, f"it failed: {failure.message}"))
        return workload

    def _load(self, workload: Workload, tasks: list[Task]) -> bool:
        """Returns whether it can be scored. If not, all its tasks that have shards left fail."""
        tries = faults.MAX_LOAD_TRIES
        if self._loaded != workload and self._can_swap_to(workload):
            tries += 1  # the swap may be at fault, and not the model
        for _ in range(tries):
            failure = self._try_loading(workload)
            if not failure:
                break
        if failure:
            error = faults.not_loaded(workload, failure.message)
        else:
            self._progress.start_clock()
            self._progress.workers(1, loading=0, waiting=0)
            if not workload.has_changed():
                return True
            error = faults.FILES_CHANGED
        for task in tasks:
            if task.left:
                faults.fail(task, error, self._progress)
        return False

    def _load_ahead(self) -> None:
        workload = self._expected
        self._expected = None
        if workload:
            self._try_loading(workload)  # a failure is met again when its turn comes

    def _try_loading(self, workload: Workload) -> Failure | None:
        self._progress.workers(0, loading=1, waiting=0)
        if self._loaded and not (self._scorer.is_ahead(workload) or self._can_swap_to(workload)):
            self._unload()
        if self._has_loaded and not self._loaded:
            gc.collect()  # so that the last model is gone before this one comes
        with self._quietly():
            if not workload.spec.server:  # which needs no torch
                self._isolate()
            failure = self._attempt(partial(self._scorer.load, workload))
        self._loaded = workload
        self._has_loaded = True
        if failure:
            self._unload()
        return failure

    def _isolate(self) -> None:
        """Shields the caller's settings, from the first use of torch until the job's end."""
        if not self._is_isolated:
            from ray_eval.engines.isolation import isolated

            self._isolation.enter_context(isolated())
            self._is_isolated = True

    def _can_swap_to(self, workload: Workload) -> bool:
        is_alike = self._loaded and workload.kind and self._loaded.kind == workload.kind
        return bool(is_alike and self._scorer.can_swap)

    def _unload(self) -> None:
        self._loaded = None
        self._attempt(self._scorer.close)  # a GPU that has faulted raises here too

    def _attempt(self, step: Callable[[], T]) -> T | Failure:
        try:
            return step()
        except Exception as error:
            if self._verbose:
                traceback.print_exception(error)
            failure = faults.failure_of(error)
            if failure.kind == "job":
                raise
            return failure

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Hides what libraries say as they load, unless the job is verbose."""
        with ExitStack() as undo:
            if not self._verbose:
                undo.enter_context(warnings.catch_warnings(action="ignore"))
                disabled = logging.root.manager.disable
                undo.callback(logging.disable, disabled)
                logging.disable(max(disabled, logging.WARNING))
            yield
