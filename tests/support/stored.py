"""Stores that are filled from chosen losses, through the product's own sums and writes."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.stats.intervals import measures
from ray_eval.store.opening import open_store

TOKENS, BYTES = 100, 400


def add_result(out, model, losses, domains=1, tokens=TOKENS, texts=None, **columns):
    """`losses` has each document's nats for every four bytes. Domains take equal stretches.

    `texts` numbers the documents' texts. By default each corpus fingerprint has its own.
    """
    store, count = open_store(str(out), writes=True), len(losses)
    if texts is None:
        texts = np.arange(count) + int(digest(columns.get("corpus_fingerprint", "f"))[:8], 16)
    key = digest([list(map(float, losses)), list(map(int, texts)), tokens, str(columns)])[:16]
    spans = pl.DataFrame({"document": np.arange(count), "nll": np.asarray(losses, float) * TOKENS})
    spans = spans.with_columns(
        document_id=pl.col("document").cast(str),
        domain=pl.format("d{}", pl.col("document") * domains // count),
        text_hash=pl.Series(texts, dtype=pl.UInt64),
        span=0,
        tokens=tokens,
        bytes=BYTES,
        chars=BYTES,
        words=None,
        tokens_left_out=0,
        nll_squared=pl.col("nll") ** 2,
    )

    def measured(rows):
        return measures({name: rows[name].to_numpy() for name in rows.columns}, None)

    by_domain = [
        {"domain": d} | measured(rows)
        for (d,), rows in spans.group_by("domain", maintain_order=True)
    ]
    for name, table in ("spans", spans), ("documents", spans), ("domains", pl.DataFrame(by_domain)):
        store.write_table(name, key, [table])
    row = {
        **{"evaluation_id": key, "model": model, "corpus": "c", "corpus_fingerprint": "f"},
        **{"protocol": "sliding", "context": 8, "stride": 4, "engine": "torch", "dtype": "float32"},
        **{
            "tokenizer_fingerprint": str(tokens),
            "model_source": model,
            "tokenizer": model,
            "revision": key,
            "tokens_left_out": 0,
            "tags": [],
            "join": "none",
            "vocabulary": 500,
            "versions": "{}",
            "corpus_options": "{}",
        },
        **dict.fromkeys(["created_at", "listed_at"], datetime.now(UTC)),
    }
    store.write_result(row | measured(spans) | columns)
    return store.result(key).to_row()
