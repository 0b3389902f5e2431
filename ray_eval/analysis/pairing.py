"""Puts two stored results side by side, on the documents that both scored."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.stats.answers import questions_of, side_by_side
from ray_eval.store.columns import Record
from ray_eval.store.records import Paired, Result
from ray_eval.store.store import Store

_MOST_UNSHARED = 1e-3  # of the bytes, where a document's first token goes unscored
_FEWEST_SHARED = 30


class PairedSums(NamedTuple):
    """Holds two results' sums side by side. The reference's columns begin with `reference_`."""

    spans: pl.DataFrame
    documents: pl.DataFrame
    has_same_tokens: bool
    share_scored: float


@dataclass(frozen=True, kw_only=True)
class FlippedQuestion(Record):
    document_id: str
    domain: str | None
    answer: str
    reference_picked: str | None
    picked: str | None
    is_right: bool


def paired_spans(a: Result, b: Result, store: Store) -> PairedSums:
    """Puts their sums side by side. Raises `InputError` unless the two scored the same text."""
    spans = _side_by_side("spans", a, b, store)
    documents = _side_by_side("documents", a, b, store)
    share = 1.0
    if a.is_sample or b.is_sample:
        weights = _shared_weights(a, b, store)
        spans = spans.join(weights, "document", maintain_order="left")
        documents = documents.join(weights, "document", maintain_order="left")
        share = b.share_scored * int(spans["tokens"].sum()) / b.tokens
    has_same_tokens = _check_same_text(a, b, spans, documents)
    for result in a, b:
        if result.withdrawn:
            raise InputError(
                f"The result of {result.model} is withdrawn: {result.withdrawn}. Run its job again."
            )
        if result.is_withheld and not has_same_tokens:
            raise InputError(
                f"The tokenizer of {result.model} loses text, so it cannot be compared with "
                "another tokenizer. Use text it can represent."
            )
    spans = spans.join(documents.select("document", "domain"), "document", maintain_order="left")
    return PairedSums(spans, documents, has_same_tokens, share)


def paired_questions(
    reference_id: str, candidate_id: str, documents: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Returns both sides' answers to the questions that `documents` lists."""
    reference = questions_of(store.read_table("choices", reference_id))
    candidate = questions_of(store.read_table("choices", candidate_id))
    return side_by_side(reference, candidate, documents)


def flipped_questions(questions: pl.DataFrame) -> tuple[FlippedQuestion, ...]:
    """Returns the questions that only one side has right, with those that moved most first."""
    moved = (pl.col("answer_share") - pl.col("reference_answer_share")).abs()
    flipped = questions.filter(pl.col("acc") != pl.col("reference_acc"))
    ordered = flipped.sort(moved, descending=True, maintain_order=True)
    return tuple(FlippedQuestion.from_frame(ordered.with_columns(is_right=pl.col("acc") > 0)))


def with_own_levels(paired: Paired, reference: Result, candidate: Result) -> Paired:
    """Takes each side's level from its result. Samples share too few documents to tell it well."""
    paired = replace(paired, reference_bpb=reference.bpb.value, bpb=candidate.bpb.value)
    if paired.tokens is None:
        return paired
    return replace(paired, reference_ppl=reference.ppl.value, ppl=candidate.ppl.value)


def _shared_weights(a: Result, b: Result, store: Store) -> pl.DataFrame:
    """Returns the documents that both scored, each with 1 over the probability of that."""
    samples = [
        store.read_table("samples", result.evaluation_id, ["document", "weight"])
        for result in (a, b)
        if result.is_sample
    ]
    shared = samples[0]
    if len(samples) == 2:
        if a.seed == b.seed:  # a document that the smaller rate draws is drawn by the larger too
            weight = pl.max_horizontal("weight", "weight_right")
        else:
            weight = pl.col("weight") * pl.col("weight_right")
        shared = shared.join(samples[1], "document").select("document", weight=weight)
    if len(shared) < _FEWEST_SHARED:
        raise InputError(
            f"The samples of {a.model} and {b.model} share only {len(shared)} documents. "
            "Score both with one seed."
        )
    return shared


def _side_by_side(table: str, a: Result, b: Result, store: Store) -> pl.DataFrame:
    """Joins their rows. A's columns begin with `reference_`, and a missing sum is 0."""
    keys = ["document", "span"] if table == "spans" else ["document"]
    reference = store.read_table(table, a.evaluation_id)
    reference = reference.rename(lambda name: name if name in keys else f"reference_{name}")
    candidate = store.read_table(table, b.evaluation_id)
    both = candidate.join(reference, keys, how="full", coalesce=True).sort(keys)
    both = both.with_columns(pl.col("^(reference_)?(tokens|bytes|nll)$").fill_null(0))
    names = {"document_id", "domain"} & set(candidate.columns)
    return both.with_columns(pl.coalesce(name, f"reference_{name}") for name in names)


def _check_same_text(a: Result, b: Result, spans: pl.DataFrame, documents: pl.DataFrame) -> bool:
    """Raises unless they scored the same text. Returns whether the tokens are the same too."""
    has_same_tokens = all(spans[n].equals(spans[f"reference_{n}"]) for n in ("tokens", "bytes"))
    has_same_windows = (a.protocol, a.context, a.stride) == (b.protocol, b.context, b.stride)
    if has_same_tokens and has_same_windows:
        return True
    # Equal counts do not show that the same tokens were left out, unless hardly any were.
    left_out = documents.select(pl.max_horizontal(pl.col("^.*tokens_left_out$")).max()).item()
    unshared = (documents["bytes"] - documents["reference_bytes"]).abs().sum()
    if left_out > 1 or unshared > _MOST_UNSHARED * a.bytes:
        if a.outdated != b.outdated:
            raise InputError(
                f"{a.model} and {b.model} did not score the same text, and the result of "
                f"{(a if a.outdated else b).model} is outdated. Run its job again."
            )
        raise InputError(
            f"{a.model} and {b.model} did not score the same text: one left out "
            f"{a.tokens_left_out:,} tokens, and the other {b.tokens_left_out:,}. Score both "
            "with a protocol that leaves none out, such as sliding, and without max_windows."
        )
    return has_same_tokens
