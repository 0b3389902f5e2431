"""The hiring policy, in states that take too many nodes to bring about for real."""

from collections import deque
from types import SimpleNamespace

import pytest

from ray_eval.cluster import crews
from ray_eval.cluster.crews import Crew, Hand
from ray_eval.cluster.resources import Needs, Resources


def crew(gpus=1, shards=50):
    return Crew(None, None, Needs(1, gpus), 1, [], deque(range(shards)))


def cluster_of(gpus_by_node):
    resources = SimpleNamespace(nodes={n: Needs(16, gpus) for n, gpus in enumerate(gpus_by_node)})
    resources.room_for = lambda needs: Resources.room_for(resources, needs)
    return resources


def hire_all(fleet, gpus_by_node, limit=None):
    resources = cluster_of(gpus_by_node)
    while chosen := crews.next_to_hire(fleet, resources, limit):
        chosen.hands.add(Hand(chosen, None, None))
    return [len(member.hands) for member in fleet]


def test_each_model_gets_a_worker_and_the_rest_go_where_the_work_is():
    assert hire_all([crew(shards=10), crew(gpus=4, shards=10), crew(shards=90)], [8]) == [1, 1, 3]


def test_no_more_workers_than_shards():
    assert hire_all([crew(shards=2)], [8, 8]) == [2]


def test_an_empty_cluster_is_asked_for_no_more_than_the_jobs_workers():
    assert hire_all([crew() for _ in range(10)], [0], limit=8) == [1] * 8 + [0] * 2


def test_a_model_that_no_node_can_hold_does_not_block_the_others():
    assert hire_all([crew(gpus=8), crew()], [2], limit=1) == [1, 1]


@pytest.mark.parametrize(("waiting_width", "is_inherited"), [(4, True), (1, False)])
def test_a_spare_engine_is_given_up_only_for_a_waiting_model_that_fits(waiting_width, is_inherited):
    done, busy, waiting = fleet = [crew(shards=0), crew(), crew(gpus=waiting_width)]
    done.kind = busy.kind = "alike"
    busy.hands = {Hand(busy, None, None) for _ in range(3)}
    heir = crews.next_to_inherit(fleet, Hand(done, None, None), cluster_of([4]), None)
    assert heir is (busy if is_inherited else None)
    assert not waiting.hands


def test_a_model_that_has_loaded_before_gets_fresh_tries_once():
    failing = crew()
    failing.has_loaded, failing.load_failures = True, crews.MAX_LOAD_TRIES
    assert not failing.gives_up_loading()
    assert failing.wants_more
    failing.load_failures = crews.MAX_LOAD_TRIES
    assert failing.gives_up_loading()
