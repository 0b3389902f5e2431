"""These tests share a Ray of two nodes with one CPU each, and an S3 server."""

from concurrent.futures import Future
from threading import Thread

import numpy as np
import pytest
import ray

import ray_eval
from ray_eval import shards
from ray_eval.cluster import scheduler, session
from tests.support import nodes, reference, s3, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import scrambled_loss
from tests.support.faults import Script
from tests.support.processes import wait_until

TEXTS = [letters(length) for length in range(150, 170)]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Not started yet, but its address and keys are in the environment of the nodes."""
    made = s3.Server(tmp_path_factory.mktemp("s3"))
    with session.environment(made.environment):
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
def job(tmp_path, llama, cluster):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    return {
        "models": [llama],
        "corpora": [corpus],
        "engine": "torch",
        "address": cluster.address,
        "out": tmp_path / "out",
    }


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 400)
    monkeypatch.setattr(scheduler, "load_engine", made := Script(tmp_path / "script"))
    yield made
    if made.folder.exists():
        made.release()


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


def check_sums(out, results, texts=TEXTS):
    """Each document of each result has the sum that the stand-in engine's formula gives."""
    tokenizer = tiny.byte_tokenizer("adds-bos")
    cuts = (reference.windows("sliding", [text], tokenizer, tiny.LIMIT) for text in texts)
    expected = [sum(scrambled_loss(np.array(ids))[-n:].sum() for ids, n in cut) for cut in cuts]
    assert len(results)
    for row in results.iter_rows(named=True):
        stored = ray_eval.open(out).documents.filter(evaluation_id=row["evaluation_id"]).collect()
        assert stored["tokens"].to_list() == [len(text) for text in texts]
        assert stored["nll"].to_list() == pytest.approx(expected, rel=1e-12)
        assert row["nll"] == pytest.approx(sum(expected), rel=1e-12)
