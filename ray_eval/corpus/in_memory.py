"""A corpus that a Python program holds becomes a file in the store, where workers can read it."""

import hashlib

import polars as pl

from ray_eval.job import Corpus, Job
from ray_eval.store.store import Store


def written_out(job: Job) -> Job:
    return job.model_copy(update={"corpora": tuple(_written(c, job) for c in job.corpora)})


def _written(corpus: Corpus, job: Job) -> Corpus:
    if isinstance(corpus.source, str):
        return corpus
    # JSON Lines, whose bytes and so whose fingerprint outlast polars' versions.
    content = corpus.source.select(pl.exclude(pl.Binary, pl.Object)).write_ndjson().encode()
    key = hashlib.sha256(content).hexdigest()[:32]
    file = Store.open(job.out, job.patience, create=True).keep_texts(key, content)
    return corpus.model_copy(update={"source": file.url, "name": corpus.name or f"texts-{key[:6]}"})
