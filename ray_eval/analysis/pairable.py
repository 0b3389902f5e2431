"""Answers "can these two be paired?" for regression checks, `compare` and the page.

They can if their settings score a document alike, and they share some documents. Their corpora
need not be equal. scripts/pairing.js repeats this in the browser.
"""

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.store.identity import are_at_default_contexts, reading_of
from ray_eval.store.records import Result
from ray_eval.store.store import Store

READING = ("join", "max_windows")
WINDOWS = ("protocol", "context", "stride")

_SIZES = ["document_id", "bytes", "chars", "words"]
_LEAST_AGREEING = 0.9
FEWEST_SAMPLED = 30


def unlike_settings(a: Result, b: Result) -> list[str]:
    """Describes the settings that keep two models from scoring a document alike."""
    are_unreached = a.full_context_share == b.full_context_share == 0  # one window a document
    if are_unreached or are_at_default_contexts(a, b):
        return differences(a, b, (*READING, "protocol"))
    return differences(a, b, READING + WINDOWS)


def differences(a: Result, b: Result, settings: tuple[str, ...]) -> list[str]:
    values = [(name, getattr(a, name), getattr(b, name)) for name in settings]
    return [f"{name} {of_a} and {of_b}" for name, of_a, of_b in values if of_a != of_b]


def are_of_one_corpus(a: Result, b: Result) -> bool:
    """Says whether they may be on versions or selections of one corpus, and so worth pairing."""
    return (
        a.corpus == b.corpus
        or a.corpus_fingerprint == b.corpus_fingerprint
        or (a.corpus_source is not None and a.corpus_source == b.corpus_source)
    )


def shared_documents(a: Result, b: Result, store: Store) -> pl.DataFrame:
    """Returns each one's number in both corpora, as `reference_document` and `document`.

    Its `weight` is 1 over the probability that both scored it. Raises `InputError` if there are
    too few.
    """
    reference = _documents(a, store)
    candidate = _documents(b, store)
    key = _key(a, b, reference, candidate)
    shared = _with_copy(candidate, key).join(
        _with_copy(reference, key), [*key, "copy"], nulls_equal=True, coalesce=False
    )
    shared = shared.sort("document")
    if shared.is_empty():
        raise InputError(f"{_both(a, b)} share no document. Score both on one corpus.")
    if b.join != "none" and not shared["document_right"].is_sorted():
        raise InputError(
            f"{_both(a, b)} have their documents in different orders, and {b.protocol} joins "
            "them. Score both on one corpus."
        )
    if (a.is_sample or b.is_sample) and len(shared) < FEWEST_SAMPLED:
        raise InputError(
            f"The samples of {a.model} and {b.model} share only {len(shared)} documents. "
            "Score both with one seed."
        )

    if a.seed == b.seed:  # a document that the smaller rate draws is drawn by the larger too
        weight = pl.max_horizontal("weight", "weight_right")
    else:
        weight = pl.col("weight") * pl.col("weight_right")
    return shared.select("document", reference_document="document_right", weight=weight)


def _documents(result: Result, store: Store) -> pl.DataFrame:
    documents = store.read_table("documents", result.evaluation_id)
    documents = documents.select("document", "text_hash", "tokens_left_out", *_SIZES)
    if not result.is_sample:
        return documents.with_columns(weight=1.0)
    weights = store.read_table("samples", result.evaluation_id, ["document", "weight"])
    return documents.join(weights, "document", maintain_order="left")


def _key(a: Result, b: Result, reference: pl.DataFrame, candidate: pl.DataFrame) -> list[str]:
    """Returns the columns in which the rows of one document agree."""
    if a.corpus_fingerprint == b.corpus_fingerprint:
        return ["document"]
    if not (reference["text_hash"].has_nulls() or candidate["text_hash"].has_nulls()):
        # Where max_windows ends inside a document, they may have scored different parts of it.
        return ["text_hash", "tokens_left_out"] if b.max_windows else ["text_hash"]

    # Formats 1 and 2 kept no hash. Ids serve instead, if they still name documents of those sizes.
    named = candidate.join(reference, "document_id", "semi")
    agreeing = named.join(reference, _SIZES, "semi", nulls_equal=True)
    if reading_of(a) != reading_of(b) or len(agreeing) < _LEAST_AGREEING * len(named):
        raise InputError(
            f"{_both(a, b)} read different text, and an earlier release did not record enough to "
            "find the documents that they share. Score both on one corpus."
        )
    return _SIZES


def _with_copy(documents: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Numbers the copies of each document, so that they are paired in their order."""
    has_copies = documents.n_unique(key) < len(documents)  # numbering a million takes seconds
    copy = pl.int_range(pl.len()).over(key) if has_copies else pl.lit(0, pl.Int64)
    return documents.select(*dict.fromkeys(["document", "weight", *key]), copy=copy)


def _both(a: Result, b: Result) -> str:
    return f"{a.model} on {a.corpus} and {b.model} on {b.corpus}"
