import itertools
from typing import NamedTuple

import pytest

from ray_eval.corpus import shards
from tests.support import mock_server
from tests.support.corpora import letters, write_jsonl

TEXTS = [letters(60 + number, number) for number in range(24)]
RECORDS = [
    {"id": f"d{number}", "text": text, "kind": "ab"[number % 2]}
    for number, text in enumerate(TEXTS)
]


class Bigram(NamedTuple):
    folder: object
    table: object

    def losses(self, table=None, texts=TEXTS):
        table = self.table if table is None else table
        every = [mock_server.TOKENIZER(text).input_ids for text in texts]
        return [-table[a, b] for ids in every for a, b in itertools.pairwise(ids)]


@pytest.fixture(scope="session")
def bigram(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bigram")
    return Bigram(folder, mock_server.bigram(folder))


@pytest.fixture
def server(bigram):
    with mock_server.listening(mock_server.MockServer(bigram.table, bigram.folder)) as running:
        yield running


@pytest.fixture
def job(server, tmp_path):
    return {
        "models": [server.url],
        "corpora": [{"source": write_jsonl(tmp_path / "c.jsonl", RECORDS), "domain_field": "kind"}],
        **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
        "out": tmp_path / "out",
    }


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "shard_tokens_of_server", lambda _: 300)
