"""Keeps workers busy with shards, and puts right what breaks. See docs/architecture.md."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.util.metrics import Counter, Gauge

from ray_eval.core.errors import EvaluationError, summarize
from ray_eval.core.progress import Progress
from ray_eval.corpus.shards import Shard
from ray_eval.executors import faults
from ray_eval.executors.faults import Failure
from ray_eval.executors.ray import pools
from ray_eval.executors.ray.actors import Placement, Reducers
from ray_eval.executors.ray.calls import Calls
from ray_eval.executors.ray.pools import Pool, Spare, Work, Worker
from ray_eval.executors.ray.resources import Resources, on_node
from ray_eval.executors.ray.visibility import Landmarks
from ray_eval.models.cache import CheckpointCache
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.reduce import reduce
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store

_TICK_SECONDS = 0.5

_prefetch = ray.remote(CheckpointCache.prefetch)
_ping = ray.remote(max_retries=0)(lambda *_: None)


class _Metrics:
    """The job's figures among Ray's Prometheus metrics, where each name begins with `ray_`."""

    def __init__(self) -> None:
        self._tokens = Counter("eval_tokens", "Tokens scored", ("model",))
        self._shards = Counter("eval_shards_done", "Shards committed", ("model",))
        self._retries = Counter("eval_retries", "Shards handed out again", ("model", "reason"))
        self._rate = Gauge("eval_tokens_per_second", "Recent tokens per second")

    def shard_done(self, model: str, tokens: int) -> None:
        self._shards.inc(tags={"model": model})
        self._tokens.inc(tokens, {"model": model})

    def retry(self, model: str, reason: str) -> None:
        self._retries.inc(tags={"model": model, "reason": reason})

    def rate(self, tokens_per_second: float) -> None:
        self._rate.set(tokens_per_second)


class Scheduler:
    def __init__(
        self,
        job: Job,
        store: Store,
        cache: CheckpointCache,
        progress: Progress,
        resources: Resources,
        landmarks: Landmarks,
    ) -> None:
        self._limit = job.workers
        self._store = store
        self._cache = cache
        self._progress = progress
        self._resources = resources
        self._landmarks = landmarks
        self._calls = Calls()
        self._metrics = _Metrics()
        self._reducers = Reducers()
        self._placement = Placement(store, cache)
        self._pools: list[Pool] = []
        self._shared: dict[Task, Any] = {}
        """Each assignment, in Ray's object store."""
        self._next_tick = 0.0
        self._keeps_one = False
        self.spare: Spare | None = None

    def run(self, tasks: list[Task], more_follow: bool) -> None:
        """Returns when each task has a result in the store, or an error."""
        self._pools = pools.form_pools(tasks, self._resources)
        self._keeps_one = more_follow
        self._shared = {task: ray.put(task.assignment) for task in tasks}
        for pool in self._pools:
            for task in pool.tasks:
                self._finish_if_scored(pool, task)
        while self._pools:
            self._calls.attend(timeout=max(self._next_tick - time.monotonic(), 0))
            if time.monotonic() >= self._next_tick:
                self._next_tick = time.monotonic() + _TICK_SECONDS
                self._tick()
        if not more_follow:
            self.stop_spare()
        self._metrics.rate(0)

    def stop_spare(self) -> None:
        if self.spare:
            self._placement.stop(self.spare.actor)
        self.spare = None

    def close(self) -> None:
        for worker in self._workers():
            self._stop(worker)
        self.stop_spare()
        self._reducers.stop()
        self._metrics.rate(0)

    def _workers(self) -> list[Worker]:
        return [worker for pool in self._pools for worker in pool.workers]

    def _tick(self) -> None:
        self._resources.refresh()
        for worker in self._workers():
            if time.monotonic() > worker.deadline:
                silence = f"no answer in {worker.deadline - worker.since:.0f} s"
                oldest = worker.work[0] if worker.work else None
                self._lose(worker, Failure("hang", silence), oldest)
        for pool in self._pools:
            self._tend(pool)
        finished = [pool for pool in self._pools if all(task.is_over for task in pool.tasks)]
        for pool in finished:
            self._pools.remove(pool)
            for worker in list(pool.workers):  # one may have stayed for a loss that is in doubt
                self._stop(worker)
        while next_pool := pools.next_to_start(self._pools, self._resources, self._limit):
            self._start(next_pool)
        self._fetch_ahead()
        self._report()

    def _report(self) -> None:
        workers = self._workers()
        placed = sum(worker.node is not None for worker in workers)
        loaded = sum(worker.is_loaded for worker in workers)
        self._progress.workers(loaded, loading=placed - loaded, waiting=len(workers) - placed)
        self._metrics.rate(self._progress.rate)

    def _tend(self, pool: Pool) -> None:
        if pool.queue:
            try:
                self._resources.check_room(pool.needs)
            except EvaluationError as error:
                self._fail_pool(pool, str(error))
        if pool.queue and pool.gives_up_loading():
            self._fail_pool(pool, faults.not_loaded(pool.workload, pool.load_error))
        for worker in [worker for worker in pool.workers if worker.is_loaded and not worker.work]:
            self._give_work(worker)
        if not pool.queue:
            self._release_idle(pool)

    def _release_idle(self, pool: Pool) -> None:
        idle = [worker for worker in pool.workers if not worker.work]
        loaded = [worker for worker in idle if worker.is_loaded]
        loading = [worker for worker in idle if not worker.is_loaded]
        # One worker stays while shards are out, to take over from one that lags or dies.
        if pool.in_doubt or any(worker.work for worker in pool.workers):
            loaded = loaded[1:]
        for worker in loaded + loading:
            self._pass_on(worker)

    # A worker's life: started, placed on a node, loaded, given shards, passed on or stopped.

    def _start(self, pool: Pool) -> None:
        worker = self._from_spare(pool) or self._fresh(pool)
        pool.workers.add(worker)
        self._await(worker, worker.actor.arrive.remote(self._landmarks), self._placed)

    def _from_spare(self, pool: Pool) -> Worker | None:
        spare = self.spare
        if not (spare and spare.fits(pool.workload, pool.needs)):
            self.stop_spare()  # or it would keep this worker from its place
            return None
        self.spare = None
        return Worker(pool, spare.actor, pool.workload, is_inherited=spare.holds is not None)

    def _fresh(self, pool: Pool) -> Worker:
        has_choice = not (self._resources.is_one_machine or pool.needs.spans_nodes)
        node = pool.claim_prepared_node() if has_choice else None
        worker = Worker(pool, self._placement.start(pool.needs, node), pool.workload)
        if node:  # someone else may take the place first, and then any node will do
            worker.allow(pools.PREPARED_NODE_SECONDS)
        return worker

    def _placed(self, worker: Worker, node: str) -> None:
        pool = worker.pool
        pool.failed_starts = 0
        worker.node = node
        worker.allow(pool.load_seconds() + self._store.patience)
        worker.other_nodes = self._placement.nodes_of_ranks(worker.actor) - {node}
        copies = []
        if worker.other_nodes:  # each needs the checkpoint, and the load waits until all have it
            copies = [self._fetch(pool, one) for one in (node, *worker.other_nodes)]
        self._await(worker, worker.actor.load.remote(worker.workload, *copies), self._loaded)
        self._reducers.ready_for(pool.tasks[0].plan)  # while the engine loads

    def _loaded(self, worker: Worker, can_swap: bool) -> None:
        if not can_swap:
            worker.pool.kind = None
        if worker.workload.has_changed():
            self._fail_pool(worker.pool, faults.FILES_CHANGED)
            return
        worker.is_loaded = True
        worker.pool.has_loaded = True
        worker.pool.load_failures = 0
        self._progress.start_clock()
        self._give_work(worker)

    def _give_work(self, worker: Worker) -> None:
        pool = worker.pool
        while work := pool.next_for(worker):
            worker.work.append(work)
            task, shard = work
            is_last_try = task.tries[shard] + len(pool.workers_on(work)) >= faults.MAX_TRIES
            call = worker.actor.score.remote(self._shared[task], shard, is_last_try)
            self._await(worker, call, self._scored, work)
        # The worker may have to wait for the store before it can answer.
        seconds = sum(map(pool.score_seconds, worker.work)) + self._store.patience
        worker.allow(seconds if worker.work else float("inf"))

    def _scored(self, worker: Worker, work: Work) -> None:
        pool = worker.pool
        task, shard = work
        pool.seconds_per_token.append((time.monotonic() - worker.since) / shard.fed)
        worker.work.remove(work)
        if shard in task.left:
            task.left.remove(shard)
            self._progress.advance(shard.targets)
            self._metrics.shard_done(pool.workload.name, shard.targets)
            self._finish_if_scored(pool, task)
        for overtaken in pool.workers_on(work):
            self._stop(overtaken)
        self._give_work(worker)
        if not worker.work:
            self._next_tick = 0

    def _pass_on(self, worker: Worker) -> None:
        worker.pool.workers.remove(worker)
        heir = pools.next_to_inherit(self._pools, worker, self._resources, self._limit)
        if not (heir and worker.node and worker.is_loaded):
            self._keep_or_stop(worker)
            return
        successor = Worker(heir, worker.actor, heir.workload, is_inherited=True)
        heir.workers.add(successor)
        heir.follows = None
        for pool in self._pools:
            if pool.follows is worker:
                pool.follows = successor
        self._placed(successor, worker.node)

    def _keep_or_stop(self, worker: Worker) -> None:
        is_last = not any(pool.queue or pool.workers for pool in self._pools)
        if self._keeps_one and is_last and worker.is_loaded and worker.pool.kind and not self.spare:
            self.spare = Spare(
                worker.actor, worker.pool.needs, worker.workload.spec, worker.workload
            )
        else:
            self._stop(worker)

    def _stop(self, worker: Worker) -> None:
        worker.pool.workers.discard(worker)
        self._placement.stop(worker.actor)
        for work in reversed(worker.work):
            worker.pool.put_back(work)

    def _await(
        self,
        worker: Worker,
        call: Any,
        then: Callable[[Worker, Any], None],
        work: Work | None = None,
    ) -> None:
        """`then` gets the work that was done, or else the call's result."""

        def answered(outcome: Any) -> None:
            if worker not in worker.pool.workers:
                return
            if isinstance(outcome, Failure):
                self._lose(worker, outcome, work)
            else:
                then(worker, work or outcome)

        self._calls.when_done(call, answered)

    def _fetch_ahead(self) -> None:
        """Gets each waiting checkpoint onto the node of a worker whose place it can take."""
        followed = {pool.follows for pool in self._pools}
        hosts = [one for one in self._workers() if one.is_loaded and one not in followed]
        waiting = (pool for pool in self._pools if pool.wants_prefetch)
        for worker, pool in zip(hosts, waiting, strict=False):
            assert worker.node
            pool.follows = worker
            # If it fails, the worker that needs the checkpoint will meet the same error.
            self._calls.when_done(self._fetch(pool, worker.node), lambda _: None)

    def _fetch(self, pool: Pool, node: str) -> Any:
        return _prefetch.options(**on_node(node)).remote(self._cache, pool.workload.weights)

    # What breaks.

    def _lose(self, worker: Worker, failure: Failure, work: Work | None) -> None:
        if failure.kind == "job":
            raise EvaluationError(failure.message)
        if work:  # held back until it is known whether it uses up a try
            worker.work.remove(work)
        if work and failure.kind == "scores":
            self._fail(worker.pool, work.task, failure.message)
            if worker in worker.pool.workers:
                self._give_work(worker)
            return
        self._stop(worker)  # an actor outlives its dead engine
        worker.pool.in_doubt += 1
        judge = partial(self._judge, worker, failure, work)
        if worker.node is None:
            judge(None)
        else:
            # Ray reports a lost node in many ways, some before it knows. A task sent there tells.
            others = [_ping.options(**on_node(node)).remote() for node in worker.other_nodes]
            self._calls.when_done(_ping.options(**on_node(worker.node)).remote(*others), judge)

    def _judge(
        self, worker: Worker, failure: Failure, work: Work | None, answer_of_node: object
    ) -> None:
        """Decides what a lost worker costs, once it is known whether its node is still there."""
        pool = worker.pool
        halvings = worker.workload.spec.halvings
        pool.in_doubt -= 1
        if isinstance(answer_of_node, Failure):
            pool.load_failures = 0
            self._retry(pool, work, "preemption", "a node has left")
        elif failure.kind == "memory" and worker.is_loaded and halvings < faults.MAX_HALVINGS:
            pool.workload = pool.workload.halved(max(pool.workload.spec.halvings, halvings + 1))
            pool.kind = None
            self._retry(pool, work, "memory", faults.HALVED)
        elif work:
            self._count_try(pool, work, failure)
        elif worker.is_inherited and not worker.is_loaded:
            pool.kind = None  # the swap may be at fault, so fresh engines get all the tries
        else:
            if worker.node is None:
                pool.failed_starts += 1
            else:
                pool.load_failures += 1
            pool.load_error = failure.message
            pool.load_failed_at = time.monotonic()

    def _count_try(self, pool: Pool, work: Work, failure: Failure) -> None:
        task, shard = work
        error = faults.use_try(task, shard, failure)
        if not error:
            self._retry(pool, work, failure.kind, f"a worker failed: {failure.message}")
        elif shard in task.left:
            self._fail(pool, task, error)

    def _retry(self, pool: Pool, work: Work | None, reason: str, remark: str) -> None:
        if work and pool.put_back(work):
            self._metrics.retry(pool.workload.name, reason)
            self._progress.note(faults.tried_again(pool.workload, remark))

    def _fail_pool(self, pool: Pool, error: str) -> None:
        for task in pool.tasks:
            if task.left:
                self._fail(pool, task, error)

    def _fail(self, pool: Pool, task: Task, error: str) -> None:
        if task.is_over:
            return
        faults.fail(task, error, self._progress)
        pool.queue = deque(work for work in pool.queue if work.task is not task)
        for worker in list(pool.workers):
            if any(work.task is task for work in worker.work):
                self._stop(worker)

    # An evaluation's end.

    def _finish_if_scored(self, pool: Pool, task: Task) -> None:
        if task.left:
            return
        if task.assignment.grader:  # Only the driver need have lm-eval.
            self._finished(pool, task, _reduced_here(task))
        else:
            reducer = self._reducers.ready_for(task.plan)
            call = reducer.remote(self._shared[task], task.plan, task.record())
            self._calls.when_done(call, partial(self._finished, pool, task))

    def _finished(self, pool: Pool, task: Task, lost: list[Shard] | Failure) -> None:
        if isinstance(lost, Failure) and lost.kind == "job":
            raise EvaluationError(lost.message)
        faults.after_reducing(task, lost, self._progress)
        if task.left:
            self._metrics.retry(pool.workload.name, "damage")
            pool.queue.extend(Work(task, shard) for shard in sorted(task.left))
        self._next_tick = 0


def _reduced_here(task: Task) -> list[Shard] | Failure:
    try:
        return reduce(task.assignment, task.plan, task.record())
    except Exception as error:
        return Failure("job" if isinstance(error, StoreError) else "crash", summarize(error))
