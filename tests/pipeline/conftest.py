import pytest

from tests.support import tiny
from tests.support.corpora import round_the_limit, write_jsonl

TEXTS = round_the_limit(tiny.LIMIT)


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
