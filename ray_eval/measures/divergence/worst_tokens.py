"""Spells out the tokens on which a candidate is furthest from its reference."""

import functools

import numpy as np
import polars as pl

from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.store.corpora import read_part
from ray_eval.store.store import Store

_TOKENS_BEFORE = 24


def in_context(
    worst: pl.DataFrame, store: Store, corpus: TokenizedCorpus, tokenizer: Tokenizer
) -> pl.DataFrame:
    read = functools.lru_cache(1)(lambda part: read_part(store, corpus, part, ["record", "ids"]))

    def before(document: int, position: int) -> str:
        part = int(np.searchsorted(corpus.record_starts, document, side="right")) - 1
        table = read(part)
        row = np.searchsorted(table["record"].to_numpy(), document - corpus.record_starts[part])
        ids = table["ids"][int(row)].values.to_numpy()
        return tokenizer.decode(ids[max(position - _TOKENS_BEFORE, 0) : position])

    def spelled(column: str) -> pl.Series:
        return pl.Series([tokenizer.decode([token]) for token in worst[column]])

    return worst.with_columns(
        text_before=pl.Series([before(*at) for at in worst.select("document", "position").rows()]),
        token=spelled("token_id"),
        top_token=spelled("top"),
        reference_top_token=spelled("reference_top"),
    )
