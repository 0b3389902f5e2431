"""These tests share one Ray, started as the product starts it."""

import pytest

from ray_eval.cluster import session
from tests.support import tiny
from tests.support.corpora import round_the_limit, write_jsonl

TEXTS = round_the_limit(tiny.LIMIT)


@pytest.fixture(scope="package", autouse=True)
def _ray():
    with session.connected(None):
        yield


@pytest.fixture
def job(tmp_path, llama):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    return {
        "models": [llama],
        "corpora": [corpus],
        "engine": "torch",
        "device": "cpu",
        "out": tmp_path / "out",
    }
