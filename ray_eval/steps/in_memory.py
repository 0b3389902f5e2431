"""A corpus that a Python program holds becomes a file in the store, where workers can read it."""

import hashlib
import re
from collections.abc import Callable
from functools import partial

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.corpus import fields
from ray_eval.corpus.listing import CorpusFiles, find_corpus, refusing_unreadable
from ray_eval.spec.job import Corpus, Job
from ray_eval.store.cache import keep_texts
from ray_eval.store.opening import open_store
from ray_eval.store.store import Store


def written_out(job: Job) -> Job:
    store = partial(open_store, job.out, job.patience, writes=True, migrates=False)
    return job.model_copy(update={"corpora": tuple(_written(c, store)[0] for c in job.corpora)})


def found_in(store: Store, corpus: Corpus) -> CorpusFiles:
    """For a store that no path leads to."""
    with refusing_unreadable():
        return find_corpus(*_written(corpus, lambda: store))


def _written(corpus: Corpus, store: Callable[[], Store]) -> tuple[Corpus, Location | None]:
    if isinstance(corpus.source, str):
        return corpus, None
    # JSON Lines, whose bytes and so whose fingerprint outlast polars' versions.
    content = _needed(corpus.source, corpus).write_ndjson().encode()
    key = hashlib.sha256(content).hexdigest()[:32]
    file = keep_texts(store(), key, content)
    named = {"source": file.url, "name": corpus.name or f"texts-{key[:6]}"}
    return corpus.model_copy(update=named), file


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
