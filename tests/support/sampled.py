"""A corpus that is large enough to sample, and models whose loss on it has a closed form."""

import math

import numpy as np

import ray_eval
from tests.support import runs, tiny
from tests.support.corpora import write_jsonl
from tests.support.engines import Formula


def records(count, seed=0):
    """Each document leans to its own letters, so some are harder. One in five is of `rare`."""
    draw, found = np.random.default_rng(seed), []
    for number in range(count):
        is_rare = number % 5 == 0
        ids = draw.normal(draw.normal(109, 5 if is_rare else 1), 2, draw.integers(4, 15))
        text = bytes(ids.clip(97, 122).astype(np.uint8)).decode()
        found.append({"text": text, "kind": "rare" if is_rare else "common"})
    return found


def loss(ids, scale=1.0):
    return scale * (np.asarray(ids) - 94) / 5 + (scale - 1) * (np.asarray(ids) % 3)


def true_ppl(some, scale=1.0, kind=None):
    text = "".join(record["text"] for record in some if kind in (None, record["kind"]))
    return math.exp(loss(list(text.encode()), scale).mean())


class Bench:
    """One store. `fed` has the windows that the last run gave its engine."""

    def __init__(self, folder, some):
        folder.mkdir(exist_ok=True)
        self.folder, self.records, self.out = folder, some, folder / "out"

    def job(self, name="m", scale=1.0, job=(), model=(), tokenizer="eos", **corpus):
        folder = self.folder / name
        runs.without_weights(folder, tiny.byte_tokenizer(tokenizer), scale=scale)
        source = write_jsonl(self.folder / "c.jsonl", self.records)
        return {
            "models": {"source": folder, "name": name, **dict(model)},
            "corpora": {"source": source, "domain_field": "kind", **corpus},
            "protocols": {"context": 16},
            **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
            "out": self.out,
        } | dict(job)

    def run(self, name="m", scale=1.0, *, engine=None, rescore=False, **keys):
        engine = engine or Formula(lambda ids: loss(ids[1:], scale))
        self.fed = engine.seen
        with runs.using(engine, 2000):
            (row,) = ray_eval.run(self.job(name, scale, **keys), rescore=rescore).to_dicts()
        return row

    @property
    def scored(self):
        return sum(window.targets.sum() for window in self.fed)

    def table(self, name, row=None):
        rows = getattr(ray_eval.open(self.out), name)
        return (rows.filter(evaluation_id=row["evaluation_id"]) if row else rows).collect()

    def last_run(self):
        return self.table("runs").sort("started_at").row(-1, named=True)
