"""Which model gets the next worker, in states that take too many nodes to bring about for real."""

from collections import deque
from types import SimpleNamespace

import pytest

from ray_eval.executors import faults
from ray_eval.executors.ray import pools
from ray_eval.executors.ray.pools import Pool, Worker
from ray_eval.executors.ray.resources import Needs, Resources


def pool(gpus=1, shards=50):
    return Pool(None, Needs(1, gpus), [], deque(range(shards)))


def cluster_of(gpus_by_node):
    resources = SimpleNamespace(nodes={n: Needs(16, gpus) for n, gpus in enumerate(gpus_by_node)})
    resources.room_for = lambda needs: Resources.room_for(resources, needs)
    return resources


def start_all(fleet, gpus_by_node, limit=None):
    resources = cluster_of(gpus_by_node)
    while chosen := pools.next_to_start(fleet, resources, limit):
        chosen.workers.add(Worker(chosen, None, None))
    return [len(member.workers) for member in fleet]


def test_each_model_gets_a_worker_and_the_rest_go_where_the_work_is():
    assert start_all([pool(shards=10), pool(gpus=4, shards=10), pool(shards=90)], [8]) == [1, 1, 3]


def test_a_model_that_spans_nodes_counts_all_their_gpus():
    wide = Pool(None, Needs(1, 16, spans_nodes=True), [], deque(range(50)))
    assert start_all([wide, pool(shards=3)], [8] * 5) == [2, 3]


def test_no_more_workers_than_shards():
    assert start_all([pool(shards=2)], [8, 8]) == [2]


def test_an_empty_cluster_is_asked_for_no_more_than_the_jobs_workers():
    assert start_all([pool() for _ in range(10)], [0], limit=8) == [1] * 8 + [0] * 2


def test_a_model_that_no_node_can_hold_does_not_block_the_others():
    assert start_all([pool(gpus=8), pool()], [2], limit=1) == [1, 1]


@pytest.mark.parametrize(("waiting_width", "is_inherited"), [(4, True), (1, False)])
def test_a_spare_engine_is_given_up_only_for_a_waiting_model_that_fits(waiting_width, is_inherited):
    done, busy, waiting = fleet = [pool(shards=0), pool(), pool(gpus=waiting_width)]
    done.kind = busy.kind = "alike"
    busy.workers = {Worker(busy, None, None) for _ in range(3)}
    heir = pools.next_to_inherit(fleet, Worker(done, None, None), cluster_of([4]), None)
    assert heir is (busy if is_inherited else None)
    assert not waiting.workers


def test_a_model_that_has_loaded_before_gets_fresh_tries_once():
    failing = pool()
    failing.has_loaded, failing.load_failures = True, faults.MAX_LOAD_TRIES
    assert not failing.gives_up_loading()
    assert failing.wants_more
    failing.load_failures = faults.MAX_LOAD_TRIES
    assert failing.gives_up_loading()
