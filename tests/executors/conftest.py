import numpy as np
import pytest

import ray_eval
from ray_eval.corpus import shards
from ray_eval.steps import workloads
from tests.support import reference, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import scrambled_loss
from tests.support.faults import Script

TEXTS = [letters(length) for length in range(150, 170)]


@pytest.fixture
def job(tmp_path, llama):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    where = {"engine": "torch", "device": "cpu", "out": tmp_path / "out"}
    return {"models": [llama], "corpora": [corpus], **where}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 400)
    monkeypatch.setattr(workloads, "load_engine", made := Script(tmp_path / "script"))
    yield made
    if made.folder.exists():
        made.release()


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
