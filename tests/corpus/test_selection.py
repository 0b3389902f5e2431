from collections import Counter

import polars as pl
import pytest
from scipy import stats

from ray_eval.corpus import pieces, selection
from tests.support import runs, tiny
from tests.support.corpora import read, texts_of, write_jsonl
from tests.support.engines import uniform

RECORDS = [{"text": f"{n}." * (n % 5), "set": "ab"[n < 10]} for n in range(100)]


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "c.jsonl", RECORDS)


def test_a_sample_depends_on_the_seed_and_not_on_the_files(corpus, tmp_path, monkeypatch):
    sample = texts_of(corpus, sample=10)
    assert len(set(sample) - {""}) == 10
    assert set(sample) < set(texts_of(corpus, sample=20))
    assert sample != texts_of(corpus, sample=10, seed=1)
    assert texts_of(corpus, sample=1000) == [r["text"] for r in RECORDS if r["text"]]

    pl.DataFrame(RECORDS).write_csv(tmp_path / "c.csv")
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200)
    assert texts_of(corpus, sample=10) == texts_of(tmp_path / "c.csv", sample=10) == sample


def test_every_sample_is_as_likely():
    drawn = Counter(frozenset(selection._draw(3, 6, seed)) for seed in range(4000))
    assert len(drawn) == 20
    assert stats.chisquare(list(drawn.values())).pvalue > 0.001


def test_a_sample_of_each_domain_is_drawn_from_what_is_eligible(corpus, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200)
    keys = {"domain_field": "set", "min_chars": 6, "exclude_ids": [3, "94"]}
    found = [d for d in read(corpus, sample_per_domain=5, **keys) if not d.skip]
    assert [d.text for d in found if d.domain == "b"] == ["4.4.4.4.", "8.8.8.", "9.9.9.9."]
    assert len(found) == 8
    assert [n for n, d in enumerate(read(corpus, **keys)) if d.skip == "excluded"] == [3, 94]


@pytest.mark.parametrize("protocol", ["sliding", "packed", "hf"])
def test_what_is_left_out_is_counted(tmp_path, protocol):
    (ids := tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfb\r\n\r\nabsent\r\n")
    records = [{"id": "b", "text": "left out"}, "kept", {"text": 1}, "no", "", "also kept"]
    tokenizer = tiny.byte_tokenizer("eos")
    keys = {"exclude_ids": ids, "min_chars": 3, "skip_broken": True}
    tables = runs.evaluate(tmp_path, records, tokenizer, uniform(), protocol, **keys)
    counts = [tables["result"][f"documents_{why}"] for why in ("excluded", "broken", "unselected")]
    assert counts == [1, 1, 2]
    if protocol == "hf":
        assert tables["result"]["bytes"] == len("kept\n\nalso kept") - 1
    else:
        assert tables["documents"].select("document_id", "bytes").rows() == [("1", 4), ("5", 9)]
