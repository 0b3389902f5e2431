"""All that a new stopping rule takes is a class. This one is in no other file."""

from dataclasses import dataclass

import pytest

import ray_eval
from ray_eval.stats.sampling import grown
from ray_eval.stopping.base import Rule
from tests.support import runs
from tests.support.engines import Formula
from tests.support.sampled import Bench, loss, records, true_ppl


class JobWithLeastDocuments(ray_eval.Job):
    least_documents: int | None = None


@dataclass(frozen=True)
class LeastDocuments(Rule):
    """Stops at the first round that has scored so many."""

    count: int

    key = "least_documents"

    @classmethod
    def asked_for(cls, job, corpus):
        count = getattr(job, "least_documents", None)
        return cls(count) if count else None

    def next_rates(self, evidence):
        return None if evidence.losses.is_drawn.sum() >= self.count else grown(evidence.rates, 1.5)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, list({record["text"]: record for record in records(4000)}.values()))


def run(bench, count, **keys):
    engine = Formula(lambda ids: loss(ids[1:]))
    with runs.using(engine, 2000):
        ray_eval.run(JobWithLeastDocuments(**bench.job(**keys), least_documents=count))
    bench.fed = engine.seen
    return bench.table("results").sort("created_at").row(-1, named=True)


def test_it_ends_the_sample_and_is_part_of_its_id(bench):
    first = run(bench, 900)
    assert 900 <= first["documents"] < 1.5 * 900
    assert first["ppl_corpus_low"] < true_ppl(bench.records) < first["ppl_corpus_high"]
    assert bench.scored == first["tokens"]
    assert (run(bench, 900), bench.scored) == (first, 0)

    second = run(bench, 2000)
    assert 2000 <= second["documents"] < 1.5 * 2000
    assert bench.scored == second["tokens"] - first["tokens"]
    assert second["evaluation_id"] != first["evaluation_id"]
    assert second["sample_of"] == first["sample_of"]


def test_it_holds_together_with_a_precision(bench):
    assert run(bench, 2000, precision=0.5)["documents"] >= 2000
    row = run(bench, 1, precision=0.01)
    assert row["ppl_corpus_high"] / row["ppl"] <= 1.01


def test_it_is_refused_where_documents_cannot_be_drawn(bench):
    with pytest.raises(ray_eval.InputError, match="least_documents draws documents one by one"):
        run(bench, 900, job={"protocols": {"name": "packed", "context": 16}})
