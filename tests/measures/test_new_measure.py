"""All that a new measure takes is a class and a job key. This one is in no other file."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from ray_eval.engines.base import Ability, by_window
from ray_eval.measures.base import Measure, Reduced
from ray_eval.measures.sums import Sums, frame_of
from ray_eval.store.columns import counts, reals
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store
from tests.support import reference, runs, tiny
from tests.support.corpora import letters

TEXTS = [letters(2000), letters(7), letters(300, 1)]


class JobWithRanks(ray_eval.Job):
    ranks: bool = False


@dataclass(frozen=True)
class Ranks(Measure):
    """The mean rank of the true token among the model's predictions."""

    title = "the mean rank"
    needs = Ability.LOGITS
    is_by_document = True
    tables = {"ranks": counts("tokens") | reals("mean_rank")}  # noqa: RUF012

    @classmethod
    def covering(cls, job, result):
        return cls() if getattr(job, "ranks", False) else None

    def asker(self, shard, read):
        def reduce(tiles, targets, gather):
            logprobs = torch.cat([tile for _, tile in tiles], 1).log_softmax(1)
            own = logprobs[range(len(targets)), targets]
            return torch.stack([own, (logprobs >= own[:, None]).sum(1).float()], 1)

        def ask(engine, some):
            rows = engine.reduce_logits(read.windows[some], reduce).numpy()
            return by_window(read.windows[some], logprob=rows[:, 0], rank=rows[:, 1])

        return ask

    def sum(self, scored):
        return Sums({"rank": scored.all("rank").astype(np.float64)})

    def reduce(self, shards):
        spans = pl.concat(frame_of(group, ["rank", "tokens"]) for group in shards.read())
        table = spans.sum().select("tokens", mean_rank=pl.col("rank") / pl.col("tokens"))
        return Reduced(tables={"ranks": [table]})


def plain_mean_rank(folder, texts):
    model, ranks = AutoModelForCausalLM.from_pretrained(folder), []
    for ids, n in reference.windows("sliding", texts, AutoTokenizer.from_pretrained(folder), 32):
        logits = model(torch.tensor([ids[:-1]])).logits[0, -n:]
        ranks += (logits >= logits[range(n), ids[-n:]][:, None]).sum(1).tolist()
    return np.mean(ranks)


@pytest.fixture
def run(tmp_path, llama):
    def run(texts, **keys):
        job = runs.job_in(tmp_path, texts, context=tiny.LIMIT) | {"models": llama}
        with runs.using():
            return ray_eval.run(JobWithRanks(**job, **keys))

    return run


def test_it_is_scored_stored_reused_and_forgotten(tmp_path, llama, run):
    def stored(result):
        return tables.ranks.filter(evaluation_id=result["evaluation_id"][0]).collect()

    run(TEXTS[:2])
    result = run(TEXTS[:2], ranks=True)
    tables = ray_eval.open(tmp_path / "out")
    expected = plain_mean_rank(llama, TEXTS[:2])
    assert stored(result)["mean_rank"].item() == pytest.approx(expected, rel=1e-4)
    assert run(TEXTS[:2], ranks=True).equals(result)

    grown = run(TEXTS, ranks=True)
    expected = plain_mean_rank(llama, TEXTS)
    assert stored(grown)["mean_rank"].item() == pytest.approx(expected, rel=1e-4)
    assert tables.runs.sort("started_at").collect()["tokens"][2:].to_list() == [0, len(TEXTS[2])]

    forget(open_store(str(tmp_path / "out")), result["evaluation_id"][0], dry_run=False)
    assert (len(stored(result)), len(stored(grown))) == (0, 1)


@pytest.mark.parametrize(
    "reduced",
    [
        Reduced({"spare": 1}),
        Reduced(tables={"spare": []}),
        Reduced(tables={"ranks": [pl.DataFrame({"tokens": 1, "mean_rank": 1.0, "spare": 1})]}),
    ],
)
def test_an_undeclared_column_is_not_dropped_in_silence(run, monkeypatch, reduced):
    monkeypatch.setattr(Ranks, "reduce", lambda *_: reduced)
    with pytest.raises(ray_eval.EvaluationError, match=r"undeclared column.* 'spare'"):
        run(TEXTS[1:], ranks=True)
