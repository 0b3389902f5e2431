"""Finds the text of documents and questions, which only the store's cache of tokens has."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.store.corpora import load_corpus, read_part
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Store

_GAP = "\n\n"  # follows each example


def document_texts(
    result: Result, documents: Iterable[int], tokens: int, store: Store
) -> dict[int, str]:
    """Returns the first scored `tokens` of those documents that the store still has."""
    texts = {}
    for rows, tokenizer in _tokenized(result, documents, store):
        for row in rows.iter_slices(1):
            ids = row["ids"][0].filter(row["scored"][0]) if "scored" in row else row["ids"][0]
            _, texts[row["document"][0]] = tokenizer.decode_next([], *ids.head(tokens))
    return texts


def question_texts(result: Result, documents: Iterable[int], store: Store) -> dict[int, str]:
    """Returns the prompts, less their examples, of those documents that the store still has."""
    texts = {}
    for rows, tokenizer in _tokenized(result, documents, store):
        for document, question, ids in rows.select("document", "question", "ids").rows():
            texts[document] = _without_examples(
                _prompt(question, ids, tokenizer), result.shots or 0
            )
    return texts


def _tokenized(
    result: Result, documents: Iterable[int], store: Store
) -> Iterator[tuple[pl.DataFrame, Tokenizer]]:
    """Yields their rows from each part that has some."""
    wanted = pl.Series(list(documents), dtype=pl.Int64)
    if wanted.is_empty() or not result.records_id:
        return
    with contextlib.suppress(StoreError):  # the figures stand without the text
        corpus = load_corpus(store, result.records_id)
        if corpus is None:
            return
        tokenizer = store.tokenizer(result.tokenizer_fingerprint)
        for part in sorted(set(corpus.record_starts.searchsorted(wanted, "right") - 1)):
            rows = pl.DataFrame(read_part(store, corpus, part))
            rows = rows.with_columns(document=pl.col("record") + int(corpus.record_starts[part]))
            yield rows.filter(pl.col("document").is_in(wanted.implode())), tokenizer


def _prompt(question: dict[str, Any], ids: list[int], tokenizer: Tokenizer) -> str:
    """Returns it with a blank where the choices differ, if they are contexts with one ending."""

    def text(some: list[int]) -> str:
        return tokenizer.decode(one for one in some if one not in tokenizer.backend.special_ids)

    end = len(ids) - question["choices"][question["answer"]]["targets"]
    choices = question["choices"][: question["count"]]
    shared = min(choice["shared"] for choice in choices)
    prompt_ends = {one["shared"] + len(one["rest"]) - one["targets"] for one in choices}
    if shared < end or prompt_ends != {end}:
        return f"{text(ids[: min(shared, end)]).rstrip()} _ {text(ids[end:]).lstrip()}"
    return text(ids[:end])


def _without_examples(prompt: str, shots: int) -> str:
    """Returns the last paragraph if there are examples, since nothing marks where they end."""
    return f"… {prompt.strip().rpartition(_GAP)[2]}" if shots else prompt.strip()
