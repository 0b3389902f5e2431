"""The scheduler's policy: which worker scores what, which model gets the next, and deadlines."""

import statistics
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ray_eval.corpus.shards import FLOPS, Shard
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import declaration
from ray_eval.executors import faults
from ray_eval.executors.ray.actors import SHARDS_IN_HAND
from ray_eval.executors.ray.resources import Needs, Resources, total
from ray_eval.models.sources import FolderSource, HubSource, Made
from ray_eval.steps.assignment import Task
from ray_eval.steps.workloads import Workload, workloads_of

MAX_FAILED_STARTS = 10  # more, since these cannot be told from preemptions

# A deadline is there to end a hang, so it leaves room for slow hardware.
GRACE_SECONDS = 120
SLOWEST = 30  # times the nominal time of a shard
LOAD_SECONDS = 900
PREPARED_NODE_SECONDS = 30
SLOWEST_HUB = 2e6  # bytes a second
SLOWEST_FOLDER = 2e7
RELOAD_SECONDS = 300

# A shard is given to a second worker too when it takes this much longer than is usual.
STRAGGLING = 3
STRAGGLING_SECONDS = 5


class Work(NamedTuple):
    task: Task
    shard: Shard


@dataclass(eq=False)
class Worker:
    """The driver's view of one worker."""

    pool: "Pool"
    actor: Any
    workload: Workload
    node: str | None = None
    other_nodes: set[str] = field(default_factory=set)
    """The other nodes that hold some of its ranks."""
    is_loaded: bool = False
    is_inherited: bool = False
    """Its engine was started for another pool."""
    work: list[Work] = field(default_factory=list)
    """The shards that it has in hand, oldest first."""
    since: float = 0
    deadline: float = float("inf")

    def allow(self, seconds: float) -> None:
        self.since = time.monotonic()
        self.deadline = self.since + seconds


@dataclass(eq=False)
class Pool:
    """The workers that hold one model, and all that it has to score."""

    workload: Workload
    needs: Needs
    tasks: list[Task]
    queue: deque[Work]
    kind: str | None = None
    """Pools of one kind can use each other's running engines."""
    workers: set[Worker] = field(default_factory=set)
    load_failures: int = 0
    failed_starts: int = 0
    has_loaded: bool = False
    load_failed_at: float = 0
    load_error: str = ""
    in_doubt: int = 0
    """Workers that were lost, and of which it is not yet known why."""
    seconds_per_token: deque[float] = field(default_factory=lambda: deque(maxlen=25))
    follows: Worker | None = None
    """The worker whose node has been given this pool's checkpoint ahead of time."""

    @property
    def wants_more(self) -> bool:
        free = sum(not worker.work for worker in self.workers)
        # Until the cause of a loss is known, a new worker might be set up to fail the same way.
        return len(self.queue) > free and self.can_load and not self.in_doubt

    @property
    def can_load(self) -> bool:
        return self.load_failures < faults.MAX_LOAD_TRIES and self.failed_starts < MAX_FAILED_STARTS

    @property
    def prepared_node_is_free(self) -> bool:
        return self.follows is not None and self.follows not in self.follows.pool.workers

    def claim_prepared_node(self) -> str | None:
        """Returns the node that has its checkpoint, if the followed worker has just left it."""
        node = self.follows.node if self.follows and self.prepared_node_is_free else None
        self.follows = None
        return node

    @property
    def wants_prefetch(self) -> bool:
        weights = self.workload.weights
        in_bucket = isinstance(weights, FolderSource) and not weights.folder.is_local
        needs_copy = in_bucket or isinstance(weights, Made)
        return needs_copy and bool(self.queue) and not self.workers and self.follows is None

    def workers_on(self, work: Work) -> list[Worker]:
        return [worker for worker in self.workers if work in worker.work]

    def next_for(self, worker: Worker) -> Work | None:
        if not worker.work:
            return self.queue.popleft() if self.queue else self._straggler()
        # Towards the end, a second shard is better left to whoever is free first.
        if len(worker.work) >= SHARDS_IN_HAND or len(self.queue) < len(self.workers):
            return None
        # A shard that has failed goes alone, so that the blame for another failure is its own.
        is_suspect = any(task.tries[shard] for task, shard in (*worker.work, self.queue[0]))
        return None if is_suspect else self.queue.popleft()

    def put_back(self, work: Work) -> bool:
        """Queues the shard again unless it is done or someone has it. Returns whether it did."""
        task, shard = work
        is_wanted = shard in task.left and not self.workers_on(work) and work not in self.queue
        if is_wanted:
            self.queue.appendleft(work)
        return is_wanted

    def gives_up_loading(self) -> bool:
        """A model that has loaded before gets fresh tries, in a while or when it must."""
        if self.can_load or self.in_doubt:
            return False
        has_worker = any(worker.node for worker in self.workers)
        is_due = time.monotonic() > self.load_failed_at + RELOAD_SECONDS
        if self.has_loaded and (is_due or not has_worker):
            self.load_failures = 0
            self.failed_starts = 0
            self.has_loaded = has_worker
            return False
        return not has_worker

    def load_seconds(self) -> float:
        # A parameter takes two operations a token, and about two bytes.
        weight_bytes = self.workload.flops_per_token
        if isinstance(self.workload.weights, HubSource | Made):
            return LOAD_SECONDS + weight_bytes / SLOWEST_HUB
        return LOAD_SECONDS + weight_bytes / SLOWEST_FOLDER

    def score_seconds(self, work: Work) -> float:
        task, shard = work
        nominal = shard.fed * self.workload.flops_per_token / FLOPS[self.workload.spec.device]
        return (GRACE_SECONDS + SLOWEST * nominal) * (1 + task.tries[shard])

    def _straggler(self) -> Work | None:
        """Finds a shard that one worker alone has had for too long."""
        if not self.seconds_per_token:
            return None
        usual = statistics.median(self.seconds_per_token)
        for worker in self.workers:
            if not worker.work:
                continue
            work = worker.work[0]
            allowed = max(STRAGGLING_SECONDS, STRAGGLING * usual * work.shard.fed)
            if time.monotonic() - worker.since > allowed and len(self.workers_on(work)) == 1:
                return work
        return None


@dataclass
class Spare:
    """A worker that waits for a pool: one that was started early, or is kept between rounds."""

    actor: Any
    needs: Needs
    spec: EngineSpec
    """It has imported the engine that this describes."""
    holds: Workload | None = None

    def fits(self, workload: Workload, needs: Needs) -> bool:
        if needs != self.needs or declaration(workload.spec) is not declaration(self.spec):
            return False
        if self.holds is None or self.holds == workload:
            return True
        return workload.kind is not None and workload.kind == self.holds.kind


def form_pools(tasks: list[Task], resources: Resources) -> list[Pool]:
    evaluations = [task.evaluation for task in tasks]
    pools = []
    for workload, indices in workloads_of(evaluations, resources.device, resources.threads):
        own = [tasks[index] for index in indices]
        needs = resources.needs_of(workload.spec)
        workload = replace(workload, spec=replace(workload.spec, spans_nodes=needs.spans_nodes))
        queue = deque(Work(task, shard) for task in own for shard in sorted(task.left))
        pools.append(Pool(workload, needs, own, queue, workload.kind))
    return pools


def next_to_inherit(
    pools: list[Pool], worker: Worker, resources: Resources, limit: int | None
) -> Pool | None:
    """Picks the pool that takes over the engine of a worker that has left its own."""
    kind = worker.pool.kind
    alike = [pool for pool in pools if kind and pool.kind == kind and pool is not worker.pool]
    able = [pool for pool in alike if not pool.load_failures]  # the others wait for a fresh engine
    heir = _most_urgent([pool for pool in able if pool.follows is worker]) or _most_urgent(able)
    # A model that has no worker yet comes before one that has.
    rival = next_to_start(pools, resources, limit)
    if heir and heir.workers and rival and not rival.workers:
        return None
    return heir


def next_to_start(pools: list[Pool], resources: Resources, limit: int | None) -> Pool | None:
    """Loading is the cost, so every model gets one worker before any gets a second."""
    room = {needs: resources.room_for(needs) for needs in {pool.needs for pool in pools}}
    # A worker that no node can hold takes nothing from the others, and tells an autoscaler.
    unplaceable = [needs for needs, count in room.items() if not count]
    for needs in unplaceable:
        alike = [pool for pool in pools if pool.needs == needs]
        urgent = _most_urgent(alike)
        if urgent and _count_workers(alike) < (limit or 1):
            return urgent

    placeable = [pool for pool in pools if room[pool.needs]]
    if limit:
        return _most_urgent(placeable) if _count_workers(placeable) < limit else None
    cluster = total(resources.nodes.values())
    taken = total(pool.needs for pool in placeable for _ in pool.workers)
    free = Needs(cluster.cpus - taken.cpus, cluster.gpus - taken.gpus)
    fitting = [
        pool
        for pool in placeable
        if pool.needs.times_in(free) > 0 and len(pool.workers) < room[pool.needs]
    ]
    return _most_urgent(fitting)


def _count_workers(pools: list[Pool]) -> int:
    return sum(len(pool.workers) for pool in pools)


def _most_urgent(pools: list[Pool]) -> Pool | None:
    return max((pool for pool in pools if pool.wants_more), key=_urgency, default=None)


def _urgency(pool: Pool) -> tuple[bool, bool, Needs, float]:
    if pool.workers:
        return False, False, Needs(), len(pool.queue) / len(pool.workers)
    # Wide workers first, while whole nodes are still free. Ties go by the job's order.
    return True, pool.prepared_node_is_free, pool.needs, 0
