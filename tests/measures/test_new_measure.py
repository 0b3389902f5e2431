"""All that a new measure takes is a class. This one is in no other file."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from ray_eval.engines.base import Ability, by_window
from ray_eval.measures.base import Measure, Reduced
from ray_eval.measures.sums import Sums, frame_of
from tests.support import reference, runs, tiny
from tests.support.corpora import letters

NAME = "a job that asks for top-1 accuracy alone"


@dataclass(frozen=True)
class TopOne(Measure):
    title, needs, label = "top-1 accuracy", Ability.LOGITS, "top"

    @classmethod
    def covering(cls, job, result):
        return cls() if job.name == NAME else None

    def asker(self, shard, read):
        windows = read.windows

        def reduce(tiles, targets, gather):
            logprobs = torch.cat([tile for _, tile in tiles], 1).log_softmax(1)
            own = logprobs[range(len(targets)), targets]
            return torch.stack([own, (own == logprobs.amax(1)).float()], 1)

        def ask(engine, some):
            rows = engine.reduce_logits(windows[some], reduce).numpy()
            return by_window(windows[some], logprob=rows[:, 0], is_top=rows[:, 1])

        return ask

    def sum(self, scored):
        return Sums({"tops": scored.all("is_top").astype(np.float64)})

    def reduce(self, shards):
        tops, tokens = sum(frame_of(g, ["tops", "tokens"]).to_numpy().sum(0) for g in shards.read())
        return Reduced({"top1_accuracy": tops / tokens})

    def is_in(self, result):
        return result["top1_accuracy"] is not None


def test_it_is_scored_stored_and_not_scored_again(tmp_path, llama):
    texts = [letters(2000), letters(7)]
    job = runs.job_in(tmp_path, texts, context=tiny.LIMIT) | {"models": llama}
    assert ray_eval.run(job)["top1_accuracy"][0] is None
    with runs.using():
        results = ray_eval.run(job | {"name": NAME})

    model, hits = AutoModelForCausalLM.from_pretrained(llama), []
    for ids, n in reference.windows("sliding", texts, AutoTokenizer.from_pretrained(llama), 32):
        tops = model(torch.tensor([ids[:-1]])).logits[0, -n:].argmax(1)
        hits += (tops == torch.tensor(ids[-n:])).tolist()
    assert 0 < results["top1_accuracy"][0] == pytest.approx(np.mean(hits))
    assert ray_eval.run(job | {"name": NAME}).equals(results)
