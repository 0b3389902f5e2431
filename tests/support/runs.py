"""Small jobs through the product, in this process. Most get an engine with a closed form."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest

import ray_eval
from ray_eval.corpus import shards
from ray_eval.models.tokenizers import load_tokenizer
from ray_eval.steps import workloads
from ray_eval.store.schemas import COMPARISON_TABLES, TABLES
from tests.support.corpora import write_jsonl


def converted(tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return load_tokenizer(folder, None, False)


def without_weights(folder, tokenizer, **config):
    """A model for an engine that needs no weights."""
    tokenizer.save_pretrained(folder)
    config |= {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def job_in(folder, records, protocol="sliding", context=16, *, max_windows=None, **corpus):
    return {
        "corpora": {"source": write_jsonl(folder / "c.jsonl", records), "name": "c", **corpus},
        "protocols": {"name": protocol, "context": context, "max_windows": max_windows},
        **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
        "keep_tokens": True,
        "out": folder / "out",
    }


@contextlib.contextmanager
def using(engine=None, shard_tokens=100):
    """Without an engine, each model gets its real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "MAX_SHARD_TOKENS", shard_tokens)
        if engine:
            patch.setattr(workloads, "load_engine", lambda _: engine)
        yield


def evaluate(folder, records, model, engine, *cut, shard_tokens=100, job=(), **keys):
    """The tables, collected, with `result` for the one row of results.

    With an engine, `model` is a tokenizer of Transformers.
    """
    folder = Path(tempfile.mkdtemp(dir=folder))
    model = without_weights(folder / "model", model) if engine else model
    with using(engine, shard_tokens):
        ray_eval.run(job_in(folder, records, *cut, **keys) | {"models": model} | dict(job))
    opened = ray_eval.open(folder / "out")
    tables = {name: getattr(opened, name).collect() for name in TABLES}
    return tables | {"result": tables["results"].row(0, named=True)}


def compared(job, reference, candidate, **how):
    """The comparison's tables, with `row` for its row of comparisons."""
    with using():
        gated = ray_eval.gate(job | {"gate": {"reference": reference}, "models": candidate}, **how)
    opened, (row,) = ray_eval.open(job["out"]), gated.to_dicts()
    own = {"comparison_id": row["comparison_id"]}
    return {n: getattr(opened, n).filter(**own).collect() for n in COMPARISON_TABLES} | {"row": row}
