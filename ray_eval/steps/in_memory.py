"""A corpus that a Python program holds becomes a file in the store, where workers can read it."""

import hashlib
import json
import re

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.corpus import fields
from ray_eval.corpus.table_values import has_json, has_records, values_of
from ray_eval.spec.job import Corpus, Job
from ray_eval.store.cache import keep_texts
from ray_eval.store.opening import open_store
from ray_eval.store.store import Store


def written_out(job: Job) -> Job:
    if all(isinstance(corpus.source, str) for corpus in job.corpora):
        return job
    store = open_store(job.out, job.patience, writes=True, migrates=False)
    corpora = tuple(written_to(store, corpus)[0] for corpus in job.corpora)
    return job.model_copy(update={"corpora": corpora})


def written_to(store: Store, corpus: Corpus) -> tuple[Corpus, Location | None]:
    """Also returns the file, if one was written."""
    if isinstance(corpus.source, str):
        return corpus, None
    # JSON Lines, whose bytes and so whose fingerprint outlast polars' versions.
    content = _as_json_lines(_needed_columns(corpus.source, corpus), corpus)
    key = hashlib.sha256(content).hexdigest()[:32]
    file = keep_texts(store, key, content)
    named = {"source": file.url, "name": corpus.name or f"texts-{key[:6]}"}
    return corpus.model_copy(update=named), file


def _as_json_lines(frame: pl.DataFrame, corpus: Corpus) -> bytes:
    """Polars would write a chat's padding, and Arrow's JSON as strings."""
    corpus = fields.decide(corpus, frame.columns)
    restored = [
        field.name
        for field in frame.schema.to_arrow()
        if has_json(field.type)
        or (has_records(field.type) and fields.is_of_chat(field.name, corpus))
    ]
    if not restored:
        return frame.write_ndjson().encode()
    others = frame.with_columns(pl.lit(None).alias(name) for name in restored).write_ndjson()
    records = [json.loads(line) for line in others.removesuffix("\n").split("\n") if line]
    for name in restored:
        for record, value in zip(records, values_of(frame[name].to_arrow(), name), strict=True):
            record[name] = value
    lines = [
        json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=str) + "\n"
        for record in records
    ]
    return "".join(lines).encode(errors="backslashreplace")  # The reader names half a character.


def _needed_columns(frame: pl.DataFrame, corpus: Corpus) -> pl.DataFrame:
    """The other columns become null, so that a message can still list them."""
    wanted = fields.wanted(frame.columns, corpus)
    for name in wanted:
        if re.search(r"\b(Binary|Object)\b", str(frame[name].dtype)):
            raise InputError(
                f"The column {name!r} holds bytes or objects. Cast it to text, or drop it."
            )
    return frame.with_columns(pl.lit(None).alias(n) for n in frame.columns if n not in wanted)
