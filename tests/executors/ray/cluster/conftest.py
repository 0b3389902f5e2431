"""These tests share a Ray of two nodes with one CPU each, and an S3 server."""

from concurrent.futures import Future
from threading import Thread

import pytest
import ray

import ray_eval
from ray_eval.core.patching import environment
from ray_eval.executors.ray import session
from tests.support import nodes, s3
from tests.support.processes import wait_until


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Not started yet, but its address and keys are in the environment of the nodes."""
    made = s3.Server(tmp_path_factory.mktemp("s3"))
    with environment(made.environment):
        yield made
    if made.process:
        made.stop()


@pytest.fixture
def bucket(server):
    if not server.process:
        server.start()
    return server


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, server):
    with nodes.cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.add()
        with session.connected(started.address):
            yield started


@pytest.fixture
def add_node(cluster):
    """Adds a node for the length of one test."""
    added = []

    def add_node(*arguments, **keywords):
        added.append(cluster.add(*arguments, **keywords))
        return added[-1]

    yield add_node
    for node in added:
        nodes.end(node)
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)


@pytest.fixture
def job(job, cluster):
    return job | {"device": "auto", "address": cluster.address}


def start(job):
    """Runs the job beside the test. `result()` waits for it."""
    future = Future()

    def run():
        try:
            future.set_result(ray_eval.run(job))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
