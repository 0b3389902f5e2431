"""The scheduler's books and its policy: who scores what, who is hired, and when one is late."""

import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

from ray_eval.assignment import Assignment
from ray_eval.cluster.resources import Needs, Resources
from ray_eval.engines import options
from ray_eval.engines.base import EngineSpec
from ray_eval.evaluation import Evaluation
from ray_eval.fingerprints import digest
from ray_eval.models.sources import FolderSource, HubSource, Made, Source
from ray_eval.shards import FLOPS, Plan, Shard

SHARDS_IN_HAND = 2  # one for the engine, and one that is being read or written

MAX_TRIES = 3
MAX_LOAD_TRIES = 2
MAX_FAILED_STARTS = 10  # more, since these cannot be told from preemptions
MAX_HALVINGS = 6

# A deadline is there to end a hang, so it leaves room for slow hardware.
GRACE_SECONDS = 120
SLOWEST = 30  # times the nominal time of a shard
LOAD_SECONDS = 900
PREPARED_NODE_SECONDS = 30
SLOWEST_HUB, SLOWEST_FOLDER = 2e6, 2e7  # bytes a second
RELOAD_SECONDS = 300

# A shard is given to a second worker too when it takes this much longer than is usual.
STRAGGLING = 3
STRAGGLING_SECONDS = 5


@dataclass(eq=False)
class Task:
    """An evaluation that is under way."""

    evaluation: Evaluation
    assignment: Assignment
    plan: Plan
    left: set[Shard]
    tries: Counter[Shard] = field(default_factory=Counter)
    reductions: int = 0
    is_over: bool = False
    error: str | None = None
    shared: Any = None
    """The assignment in Ray's object store."""

    @property
    def tokens_left(self) -> int:
        return sum(shard.targets for shard in self.left)


Work = tuple[Task, Shard]


@dataclass(eq=False)
class Hand:
    """The driver's view of one worker."""

    crew: "Crew"
    actor: Any
    spec: EngineSpec
    node: str | None = None
    is_loaded: bool = False
    is_inherited: bool = False
    """Its engine was started for another crew."""
    work: list[Work] = field(default_factory=list)
    """Oldest first."""
    since: float = 0
    deadline: float = float("inf")

    def allow(self, seconds: float) -> None:
        self.since = time.monotonic()
        self.deadline = self.since + seconds


@dataclass(eq=False)
class Crew:
    """The workers that hold one model, and all that it has to score."""

    spec: EngineSpec
    weights: Source
    needs: Needs
    flops_per_token: int
    tasks: list[Task]
    queue: deque[Work]
    kind: str | None = None
    """Crews of one kind can use each other's running engines."""
    hands: set[Hand] = field(default_factory=set)
    load_failures: int = 0
    failed_starts: int = 0
    has_loaded: bool = False
    load_failed_at: float = 0
    load_error: str = ""
    in_doubt: int = 0
    """Workers that were lost, and of which it is not yet known why."""
    seconds_per_token: deque[float] = field(default_factory=lambda: deque(maxlen=25))
    follows: Hand | None = None
    """The worker whose node has been given this crew's checkpoint ahead of time."""

    @property
    def name(self) -> str:
        return self.tasks[0].evaluation.checkpoint.name

    @property
    def wants_more(self) -> bool:
        free = sum(not hand.work for hand in self.hands)
        # Until the cause of a loss is known, a new worker might be set up to fail the same way.
        return len(self.queue) > free and self.can_load and not self.in_doubt

    @property
    def can_load(self) -> bool:
        return self.load_failures < MAX_LOAD_TRIES and self.failed_starts < MAX_FAILED_STARTS

    @property
    def prepared_node_is_free(self) -> bool:
        return self.follows is not None and self.follows not in self.follows.crew.hands

    def claim_prepared_node(self) -> str | None:
        """The node that has its checkpoint, if the worker that it follows has just left it."""
        node = self.follows.node if self.follows and self.prepared_node_is_free else None
        self.follows = None
        return node

    @property
    def wants_prefetch(self) -> bool:
        in_bucket = isinstance(self.weights, FolderSource) and not self.weights.folder.is_local
        is_elsewhere = in_bucket or isinstance(self.weights, Made)
        return is_elsewhere and bool(self.queue) and not self.hands and self.follows is None

    def hands_on(self, work: Work) -> list[Hand]:
        return [hand for hand in self.hands if work in hand.work]

    def next_for(self, hand: Hand) -> Work | None:
        if not hand.work:
            return self.queue.popleft() if self.queue else self._straggler()
        # Towards the end, a second shard is better left to whoever is free first.
        if len(hand.work) >= SHARDS_IN_HAND or len(self.queue) < len(self.hands):
            return None
        # A shard that has failed goes alone, so that the blame for another failure is its own.
        is_suspect = any(task.tries[shard] for task, shard in (*hand.work, self.queue[0]))
        return None if is_suspect else self.queue.popleft()

    def put_back(self, work: Work) -> bool:
        """Whether it had to go back, since it is neither done nor anyone else's."""
        task, shard = work
        is_wanted = shard in task.left and not self.hands_on(work) and work not in self.queue
        if is_wanted:
            self.queue.appendleft(work)
        return is_wanted

    def gives_up_loading(self) -> bool:
        """A model that has loaded before gets fresh tries, in a while or when it must."""
        if self.can_load or self.in_doubt:
            return False
        has_worker = any(hand.node for hand in self.hands)
        is_due = time.monotonic() > self.load_failed_at + RELOAD_SECONDS
        if self.has_loaded and (is_due or not has_worker):
            self.load_failures = self.failed_starts = 0
            self.has_loaded = has_worker
            return False
        return not has_worker

    def load_seconds(self) -> float:
        # A parameter takes two operations a token, and about two bytes.
        rate = SLOWEST_HUB if isinstance(self.weights, HubSource | Made) else SLOWEST_FOLDER
        return LOAD_SECONDS + self.flops_per_token / rate

    def score_seconds(self, work: Work) -> float:
        task, shard = work
        nominal = shard.fed * self.flops_per_token / FLOPS[self.spec.device]
        return (GRACE_SECONDS + SLOWEST * nominal) * (1 + task.tries[shard])

    def _straggler(self) -> Work | None:
        """A shard that one worker alone has had for too long."""
        if not self.seconds_per_token:
            return None
        usual, now = statistics.median(self.seconds_per_token), time.monotonic()
        for hand in self.hands:
            for work in hand.work[:1]:
                allowed = max(STRAGGLING_SECONDS, STRAGGLING * usual * work[1].fed)
                if now - hand.since > allowed and len(self.hands_on(work)) == 1:
                    return work
        return None


def form_crews(tasks: list[Task], resources: Resources) -> list[Crew]:
    """A crew for each engine that has to be loaded, however many corpora it scores."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        e = task.evaluation
        # vLLM settles LongRoPE by the longest window, so a long one must not share with a short.
        settings = e.engine, e.dtype, e.options, e.checkpoint.given.trust_remote_code
        key = digest([e.checkpoint.fingerprint, settings, e.crosses_long_rope])
        groups.setdefault(key, []).append(task)

    crews = []
    for group in groups.values():
        first = group[0].evaluation
        longest = max(task.evaluation.windowing.size for task in group)
        crews.append(
            Crew(
                replace(first.spec(resources.device, resources.threads), longest_window=longest),
                first.weights,
                resources.worker_needs(options.width(first.options)),
                first.checkpoint.flops_per_token(longest),
                group,
                deque((task, shard) for task in group for shard in sorted(task.left)),
                _kind(first, longest),
            )
        )
    return crews


def _kind(evaluation: Evaluation, longest_window: int) -> str | None:
    checkpoint = evaluation.checkpoint
    if checkpoint.given.trust_remote_code:  # what its code did to the process cannot be undone
        return None
    if checkpoint.own:
        factory = checkpoint.own.factory  # a process keeps the modules that it has imported
        return digest([factory.import_path, None if factory.pickled else factory.name])
    if evaluation.engine == "torch":
        return "torch"
    return digest([checkpoint.architecture, evaluation.dtype, evaluation.options, longest_window])


def next_to_inherit(
    crews: list[Crew], hand: Hand, resources: Resources, limit: int | None
) -> Crew | None:
    """The crew that takes over the engine of a worker that has left its own, to save a start."""
    hired = next_to_hire(crews, resources, limit)
    alike = (c for c in crews if c.kind and c.kind == hand.crew.kind and c is not hand.crew)
    able = [crew for crew in alike if not crew.load_failures]  # those wait for a fresh engine
    heir = _most_urgent([crew for crew in able if crew.follows is hand]) or _most_urgent(able)
    # A model that has no worker yet comes before one that has.
    return None if heir and heir.hands and hired and not hired.hands else heir


def next_to_hire(crews: list[Crew], resources: Resources, limit: int | None) -> Crew | None:
    """Loading is the cost, so every model gets one worker before any gets a second."""
    room = {needs: resources.room_for(needs) for needs in {crew.needs for crew in crews}}
    # A worker that no node can hold takes nothing from the others, and tells an autoscaler.
    for needs in [needs for needs, count in room.items() if not count]:
        alike = [crew for crew in crews if crew.needs == needs]
        if sum(len(crew.hands) for crew in alike) < (limit or 1) and (crew := _most_urgent(alike)):
            return crew

    placeable = [crew for crew in crews if room[crew.needs]]
    if limit:
        has_place = sum(len(crew.hands) for crew in placeable) < limit
        fitting = placeable if has_place else []
    else:
        totals = map(sum, zip(*resources.nodes.values(), strict=True))
        taken = [sum(c.needs[kind] * len(c.hands) for c in placeable) for kind in range(2)]
        free = Needs(*(total - used for total, used in zip(totals, taken, strict=True)))
        fitting = [
            c for c in placeable if c.needs.times_in(free) > 0 and len(c.hands) < room[c.needs]
        ]
    return _most_urgent(fitting)


def _most_urgent(crews: list[Crew]) -> Crew | None:
    return max((crew for crew in crews if crew.wants_more), key=_urgency, default=None)


def _urgency(crew: Crew) -> tuple[bool, bool, Needs, float]:
    if crew.hands:
        return False, False, Needs(), len(crew.queue) / len(crew.hands)
    # Wide workers first, while whole nodes are still free. Ties go by the job's order.
    return True, crew.prepared_node_is_free, crew.needs, 0
