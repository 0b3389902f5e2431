"""A corpus that a Python program holds becomes a file in the store, where workers can read it."""

import hashlib
import re

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.spec.job import Corpus, Job
from ray_eval.store.cache import keep_texts
from ray_eval.store.opening import open_store


def written_out(job: Job) -> Job:
    return job.model_copy(update={"corpora": tuple(_written(c, job) for c in job.corpora)})


def _written(corpus: Corpus, job: Job) -> Corpus:
    if isinstance(corpus.source, str):
        return corpus
    # JSON Lines, whose bytes and so whose fingerprint outlast polars' versions.
    content = _needed(corpus.source, corpus).write_ndjson().encode()
    key = hashlib.sha256(content).hexdigest()[:32]
    file = keep_texts(open_store(job.out, job.patience, writes=True, migrates=False), key, content)
    return corpus.model_copy(update={"source": file.url, "name": corpus.name or f"texts-{key[:6]}"})


def _needed(frame: pl.DataFrame, corpus: Corpus) -> pl.DataFrame:
    """Other columns are null, so that a message can list them."""
    wanted = fields.wanted(frame.columns, corpus)
    for name in (
        name for name in wanted if re.search(r"\b(Binary|Object)\b", str(frame[name].dtype))
    ):
        raise InputError(
            f"The column {name!r} holds bytes or objects. Cast it to text, or drop it."
        )
    return frame.with_columns(pl.lit(None).alias(n) for n in frame.columns if n not in wanted)
