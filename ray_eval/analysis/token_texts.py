"""The view that gives `tokens` with their text."""

import polars as pl

from ray_eval.core.errors import visible
from ray_eval.corpus.pretokenized import token_bytes
from ray_eval.store.index import indexed_results
from ray_eval.store.scanning import scan
from ray_eval.store.store import Store

_TOKENIZER = "tokenizer_fingerprint"
_VOCABULARY = {_TOKENIZER: pl.String, "token_id": pl.Int64, "text": pl.String, "token": pl.String}


def token_texts(store: Store) -> pl.LazyFrame:
    """A result that has several names goes by its last, so that no token counts twice."""
    kept = indexed_results(store).filter("has_tokens").unique("evaluation_id", keep="last")
    entries = [
        (fingerprint, token_id, text, visible(text))
        for fingerprint in kept[_TOKENIZER].unique()
        for token_id, text in enumerate(_texts(fingerprint, store))
    ]
    vocabularies = pl.LazyFrame(entries, _VOCABULARY, orient="row")
    names = kept.lazy().select("evaluation_id", "model", "corpus", _TOKENIZER)
    return (
        scan(store, "tokens")
        .join(names, "evaluation_id", maintain_order="left")
        .join(vocabularies, [_TOKENIZER, "token_id"], "left", maintain_order="left")
        .drop(_TOKENIZER)
    )


def _texts(fingerprint: str, store: Store) -> list[str]:
    """By token id. The bytes of part of a character are spelled out."""
    tokenizer = store.tokenizer(fingerprint)
    return [
        raw.decode(errors="backslashreplace") or tokenizer.decode([token_id])
        for token_id, raw in enumerate(token_bytes(tokenizer).by_id)
    ]
