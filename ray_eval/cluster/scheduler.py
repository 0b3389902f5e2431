"""Keeps workers busy with shards, and puts right what breaks. See docs/architecture.md."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_eval.cluster import crews
from ray_eval.cluster.calls import Calls
from ray_eval.cluster.context import Context
from ray_eval.cluster.crews import Crew, Hand, Task, Work
from ray_eval.cluster.metrics import Metrics
from ray_eval.cluster.reducing import Reducers
from ray_eval.cluster.resources import on_node
from ray_eval.cluster.worker import Failure, Worker
from ray_eval.engines.base import load_engine
from ray_eval.errors import EvaluationError
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import folders_of
from ray_eval.shards import Shard

_ROUND_SECONDS = 0.5

# The scheduler replaces a worker itself, so that it knows what was lost.
_Worker: Any = ray.remote(max_restarts=0, max_task_retries=0)(Worker)
_prefetch = ray.remote(CheckpointCache.prefetch)
_ping = ray.remote(max_retries=0)(lambda: None)


class Scheduler:
    def __init__(self, context: Context) -> None:
        self._context, self._store = context, context.store
        self._resources, self._progress = context.resources, context.progress
        self._calls, self._metrics, self._reducers = Calls(), Metrics(), Reducers()
        self._crews: list[Crew] = []
        self._listed_at: dict[Task, datetime] = {}
        self._next_round = 0.0

    def run(self, tasks: list[Task]) -> None:
        """Returns when each task has a result in the store, or an error."""
        # Results are listed in the job's order, whichever happens to finish first.
        now = datetime.now(UTC)
        self._listed_at = {task: now + timedelta(microseconds=n) for n, task in enumerate(tasks)}
        self._crews = crews.form_crews(tasks, self._resources)
        for crew in self._crews:
            for task in crew.tasks:
                task.shared = ray.put(task.assignment)
                self._finish_if_scored(crew, task)
        try:
            while self._crews:
                self._calls.attend(timeout=max(self._next_round - time.monotonic(), 0))
                if time.monotonic() >= self._next_round:
                    self._next_round = time.monotonic() + _ROUND_SECONDS
                    self._do_round()
        finally:
            for hand in self._hands():
                self._dismiss(hand)
            self._reducers.dismiss()
            self._metrics.rate(0)

    def _hands(self) -> list[Hand]:
        return [hand for crew in self._crews for hand in crew.hands]

    def _do_round(self) -> None:
        self._resources.refresh()
        for hand in self._hands():
            if time.monotonic() > hand.deadline:
                silence = f"no answer in {hand.deadline - hand.since:.0f} s"
                self._lose(hand, Failure("hang", silence), hand.work[0] if hand.work else None)
        for crew in self._crews:
            self._tend(crew)
        self._crews = [c for c in self._crews if not all(task.is_over for task in c.tasks)]
        while next_crew := crews.next_to_hire(
            self._crews, self._resources, self._context.job.workers
        ):
            self._hire(next_crew)
        self._fetch_ahead()
        hands = self._hands()
        placed = sum(hand.node is not None for hand in hands)
        loaded = sum(hand.is_loaded for hand in hands)
        self._progress.workers(loaded, loading=placed - loaded, waiting=len(hands) - placed)
        self._metrics.rate(self._progress.rate)

    def _tend(self, crew: Crew) -> None:
        if crew.queue:
            try:
                self._resources.check_room(crew.needs)
            except EvaluationError as error:
                self._fail_crew(crew, str(error))
        if crew.queue and crew.gives_up_loading():
            self._fail_crew(
                crew, f"the model did not load on {crew.spec.engine}: {crew.load_error}"
            )
        for hand in [hand for hand in crew.hands if hand.is_loaded and not hand.work]:
            self._give_work(hand)
        if not crew.queue:
            # One worker stays while shards are out, to take over from one that lags or dies.
            spares = sorted((h for h in crew.hands if not h.work), key=lambda h: not h.is_loaded)
            is_out = bool(crew.in_doubt) or any(hand.work for hand in crew.hands)
            for hand in spares[is_out and any(hand.is_loaded for hand in spares) :]:
                self._pass_on(hand)

    # A worker's life: hired, placed on a node, loaded, given shards, passed on or dismissed.

    def _hire(self, crew: Crew) -> None:
        options: dict[str, Any] = crew.needs.options | {"max_concurrency": crews.SHARDS_IN_HAND}
        node = None if self._resources.is_one_machine else crew.claim_prepared_node()
        if node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
        hand = Hand(crew, _Worker.options(**options).remote(), crew.spec)
        if node:  # someone else may take the place first, and then any node will do
            hand.allow(crews.PREPARED_NODE_SECONDS)
        crew.hands.add(hand)
        self._await(hand, hand.actor.arrive.remote(self._context.landmarks), self._placed)

    def _placed(self, hand: Hand, node: str) -> None:
        crew, hand.node, hand.crew.failed_starts = hand.crew, node, 0
        hand.allow(crew.load_seconds() + self._store.patience)
        engine = load_engine, hand.spec, crew.weights, crew.tasks[0].assignment.versions
        call = hand.actor.load.remote(*engine, self._store, self._context.cache)
        self._await(hand, call, self._loaded)
        self._reducers.ready_for(crew.tasks[0].plan)  # while the engine loads

    def _loaded(self, hand: Hand, can_swap: bool) -> None:
        if not can_swap:
            hand.crew.kind = None
        if any(one.folder.is_local and one.has_changed() for one in folders_of(hand.crew.weights)):
            self._fail_crew(hand.crew, "its files changed while the job ran. Run the job again.")
            return
        hand.is_loaded = hand.crew.has_loaded = True
        hand.crew.load_failures = 0
        self._progress.start_clock()
        self._give_work(hand)

    def _give_work(self, hand: Hand) -> None:
        crew = hand.crew
        while work := crew.next_for(hand):
            hand.work.append(work)
            task, shard = work
            is_last_try = task.tries[shard] + len(crew.hands_on(work)) >= crews.MAX_TRIES
            call = hand.actor.score.remote(task.shared, shard, is_last_try)
            self._await(hand, call, self._scored, work)
        # The worker may have to wait for the store before it can answer.
        seconds = sum(map(crew.score_seconds, hand.work)) + self._store.patience
        hand.allow(seconds if hand.work else float("inf"))

    def _scored(self, hand: Hand, work: Work) -> None:
        crew, (task, shard) = hand.crew, work
        crew.seconds_per_token.append((time.monotonic() - hand.since) / shard.fed)
        hand.work.remove(work)
        if shard in task.left:
            task.left.remove(shard)
            self._progress.advance(shard.targets)
            self._metrics.shard_done(crew.name, shard.targets)
            self._finish_if_scored(crew, task)
        for overtaken in crew.hands_on(work):
            self._dismiss(overtaken)
        self._give_work(hand)
        if not hand.work:
            self._next_round = 0

    def _pass_on(self, hand: Hand) -> None:
        hand.crew.hands.remove(hand)
        heir = crews.next_to_inherit(self._crews, hand, self._resources, self._context.job.workers)
        if not (heir and hand.node and hand.is_loaded):
            self._dismiss(hand)
            return
        heir.hands.add(successor := Hand(heir, hand.actor, heir.spec, is_inherited=True))
        heir.follows = None
        for crew in self._crews:
            if crew.follows is hand:
                crew.follows = successor
        self._placed(successor, hand.node)

    def _dismiss(self, hand: Hand) -> None:
        hand.crew.hands.discard(hand)
        ray.kill(hand.actor)
        for work in reversed(hand.work):
            hand.crew.put_back(work)

    def _await(
        self, hand: Hand, call: Any, then: Callable[[Hand, Any], None], work: Work | None = None
    ) -> None:
        """`then` gets the work that was done, or else the call's result."""

        def answered(outcome: Any) -> None:
            if hand not in hand.crew.hands:
                return
            if isinstance(outcome, Failure):
                self._lose(hand, outcome, work)
            else:
                then(hand, work or outcome)

        self._calls.when_done(call, answered)

    def _fetch_ahead(self) -> None:
        """Gets each waiting checkpoint onto the node of a worker whose place it can take."""
        followed = {crew.follows for crew in self._crews}
        hosts = (hand for hand in self._hands() if hand.is_loaded and hand not in followed)
        for crew, hand in zip((c for c in self._crews if c.wants_prefetch), hosts, strict=False):
            assert hand.node
            crew.follows = hand
            fetch = _prefetch.options(**on_node(hand.node))
            # If it fails, the worker that needs the checkpoint will meet the same error.
            call = fetch.remote(self._context.cache, crew.weights)
            self._calls.when_done(call, lambda _: None)

    # What breaks.

    def _lose(self, hand: Hand, failure: Failure, work: Work | None) -> None:
        if failure.kind == "job":
            raise EvaluationError(failure.message)
        if work:  # held back until it is known whether it uses up a try
            hand.work.remove(work)
        if work and failure.kind == "scores":
            self._fail(hand.crew, work[0], failure.message)
            if hand in hand.crew.hands:
                self._give_work(hand)
            return
        self._dismiss(hand)  # an actor outlives its dead engine
        hand.crew.in_doubt += 1
        judge = partial(self._judge, hand, failure, work)
        if hand.node is None:
            judge(None)
        else:
            # Ray reports a lost node in many ways, some before it knows. A task sent there tells.
            self._calls.when_done(_ping.options(**on_node(hand.node)).remote(), judge)

    def _judge(
        self, hand: Hand, failure: Failure, work: Work | None, answer_of_node: object
    ) -> None:
        crew = hand.crew
        crew.in_doubt -= 1
        if isinstance(answer_of_node, Failure):
            crew.load_failures = 0
            self._retry(crew, work, "preemption", "a node has left")
        elif (
            failure.kind == "memory" and hand.is_loaded and hand.spec.halvings < crews.MAX_HALVINGS
        ):
            crew.spec = replace(crew.spec, halvings=max(crew.spec.halvings, hand.spec.halvings + 1))
            # A running engine may not be able to change its batches.
            crew.kind = None
            self._retry(crew, work, "memory", "out of memory, so its batches are halved")
        elif work:
            self._count_try(crew, work, failure)
        elif hand.is_inherited and not hand.is_loaded:
            crew.kind = None  # the swap may be at fault, so fresh engines get all the tries
        else:
            crew.load_failures += hand.node is not None
            crew.failed_starts += hand.node is None
            crew.load_error, crew.load_failed_at = failure.message, time.monotonic()

    def _count_try(self, crew: Crew, work: Work, failure: Failure) -> None:
        task, shard = work
        task.tries[shard] += 1
        if task.tries[shard] < crews.MAX_TRIES:
            self._retry(crew, work, failure.kind, f"a worker failed: {failure.message}")
        elif shard in task.left:
            suspect = self._store.suspect(task.assignment.folder, shard.name) or "one shard"
            self._fail(
                crew, task, f"{crews.MAX_TRIES} workers failed on {suspect}: {failure.message}"
            )

    def _retry(self, crew: Crew, work: Work | None, reason: str, remark: str) -> None:
        if work and crew.put_back(work):
            self._metrics.retry(crew.name, reason)
            self._progress.note(f"{crew.name}: {remark.rstrip('.')}. Its shard is tried again.")

    def _fail_crew(self, crew: Crew, error: str) -> None:
        for task in crew.tasks:
            if task.left:
                self._fail(crew, task, error)

    def _fail(self, crew: Crew, task: Task, error: str) -> None:
        if not task.is_over:
            self._progress.advance_total(-task.tokens_left)
            self._progress.note(f"{task.evaluation} has failed.")
            task.is_over, task.error, task.left = True, error, set()
            crew.queue = deque(work for work in crew.queue if work[0] is not task)
            for hand in [h for h in crew.hands if any(work[0] is task for work in h.work)]:
                self._dismiss(hand)

    # An evaluation's end.

    def _finish_if_scored(self, crew: Crew, task: Task) -> None:
        if not task.left:
            task.reductions += 1
            record = task.evaluation.record() | {"listed_at": self._listed_at[task]}
            finish = self._reducers.ready_for(task.plan)
            call = finish.remote(self._store, task.shared, task.plan, record)
            self._calls.when_done(call, partial(self._finished, crew, task))

    def _finished(self, crew: Crew, task: Task, lost: list[Shard] | Failure) -> None:
        if isinstance(lost, Failure):
            if lost.kind == "job":
                raise EvaluationError(lost.message)
            self._fail(crew, task, f"its shards are scored, but adding them failed: {lost.message}")
        elif not lost:
            task.is_over, self._next_round = True, 0
        elif task.reductions >= crews.MAX_TRIES:
            self._fail(crew, task, "its shards keep being lost or damaged. Check the store.")
        else:
            self._progress.note(f"{task.evaluation}: scoring {len(lost)} damaged shard(s) again.")
            self._progress.advance_total(sum(shard.targets for shard in lost))
            self._metrics.retry(crew.name, "damage")
            task.left = set(lost)
            crew.queue.extend((task, shard) for shard in lost)
