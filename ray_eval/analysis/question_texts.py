"""Finds the text of a task's questions. Only the store's cache of tokenized corpora has it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.store.corpora import read_part, stored_corpora
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Store

_GAP = "\n\n"  # follows each example


def question_texts(result: Result, documents: Iterable[int], store: Store) -> dict[int, str]:
    """Returns the prompts, less their examples, of those documents that the store still has."""
    wanted = store.read_table("documents", result.evaluation_id).filter(
        pl.col("document").is_in(list(documents))
    )
    if wanted.is_empty():
        return {}
    by_hash: dict[int, str] = {}
    with contextlib.suppress(StoreError):  # The figures stand without the text.
        tokenizer = store.tokenizer(result.tokenizer_fingerprint)
        for part in _parts_of_tasks(result.tokenizer_fingerprint, store):
            missing = set(wanted["text_hash"]) - by_hash.keys()
            for row in part.filter(pl.col("text_hash").is_in(missing)).to_dicts():
                prompt = _prompt(row["question"], row["ids"], tokenizer)
                by_hash[row["text_hash"]] = _without_examples(prompt, result.shots or 0)
            if missing <= by_hash.keys():
                break
    hashes = wanted.select("document", "text_hash").rows()
    return {document: by_hash[own] for document, own in hashes if own in by_hash}


def _parts_of_tasks(tokenizer_fingerprint: str, store: Store) -> Iterator[pl.DataFrame]:
    for corpus in stored_corpora(store):
        for number, part in enumerate(corpus.parts):
            # A part that lists no records is in an earlier release's form.
            is_of_task = part.longest_choice and part.records_name
            if corpus.tokenizer_fingerprint == tokenizer_fingerprint and is_of_task:
                table = read_part(store, corpus, number, ["text_hash", "ids", "question"])
                yield pl.DataFrame(table)


def _prompt(question: dict[str, Any], ids: list[int], tokenizer: Tokenizer) -> str:
    """Where the choices are contexts with one ending, a blank stands for where they differ."""

    def text(some: list[int]) -> str:
        return tokenizer.decode(one for one in some if one not in tokenizer.backend.special_ids)

    end = len(ids) - question["choices"][question["answer"]]["targets"]
    shared = min(choice["shared"] for choice in question["choices"][: question["count"]])
    if shared < end:
        return f"{text(ids[:shared]).rstrip()} _ {text(ids[end:]).lstrip()}"
    return text(ids[:end])


def _without_examples(prompt: str, shots: int) -> str:
    """A question has about as many paragraphs as each example."""
    paragraphs = prompt.split(_GAP)
    own = max(len(paragraphs) // (shots + 1), 1)
    return _GAP.join(paragraphs[-own:]).strip()
