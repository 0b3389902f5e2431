"""Puts two stored results side by side, on the documents that both scored."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.pairable import shared_documents
from ray_eval.core.errors import InputError
from ray_eval.stats.answers import questions_of, side_by_side
from ray_eval.store.columns import Record
from ray_eval.store.records import Paired, Result
from ray_eval.store.store import Store

_MOST_UNSHARED = 1e-3  # of the bytes, where a document's first token goes unscored


class PairedSums(NamedTuple):
    """Holds two results' sums side by side. The reference's columns begin with `reference_`.

    Documents have the candidate's numbers, ids and domains.
    """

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
    """Puts their sums side by side. Raises `InputError` unless they scored some text alike."""
    shared = shared_documents(a, b, store)
    spans = side_by_side_in("spans", a, b, shared, store)
    documents = side_by_side_in("documents", a, b, shared, store)
    share = 1.0
    if a.is_sample or b.is_sample:
        tokens = spans.select(pl.coalesce("emitted_tokens", "tokens").sum()).item()
        share = b.share_scored * tokens / b.scored_tokens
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


def as_judged(sums: pl.DataFrame, a: Result, b: Result) -> pl.DataFrame:
    """Returns the sums that a regression check judges: in chats, all that the assistant emits."""
    if a.emitted.emitted_tokens is None or b.emitted.emitted_tokens is None:
        return sums
    # Templates spell their markers differently, so both sides get the candidate's size.
    size = pl.col("emitted_tokens").fill_null(0)
    return sums.with_columns(
        nll=pl.col("emitted_nll").fill_null(0),
        reference_nll=pl.col("reference_emitted_nll").fill_null(0),
        tokens=size,
        bytes=size,
        reference_bytes=size,
    )


def paired_questions(
    reference_id: str, candidate_id: str, documents: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Returns both sides' answers to the questions that `documents` lists."""
    reference = questions_of(store.read_table("choices", reference_id))
    if "reference_document" in documents:  # a gate's sides have one corpus, and so one numbering
        reference = _renumbered(reference, documents)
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


def side_by_side_in(
    table: str, a: Result, b: Result, shared: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Joins their rows of the shared documents, in `spans` or `documents`. A missing sum is 0."""
    keys = ["document", "span"] if table == "spans" else ["document"]
    reference = _renumbered(store.read_table(table, a.evaluation_id), shared)
    reference = reference.rename(lambda name: name if name in keys else f"reference_{name}")
    candidate = store.read_table(table, b.evaluation_id)
    both = candidate.join(reference, keys, how="full", coalesce=True).join(shared, "document")
    return both.sort(keys).with_columns(pl.col("^(reference_)?(tokens|bytes|nll)$").fill_null(0))


def _renumbered(reference: pl.DataFrame, shared: pl.DataFrame) -> pl.DataFrame:
    """Gives the reference's rows of the shared documents the candidate's numbers."""
    numbers = shared.select("document", "reference_document")
    rows = reference.rename({"document": "reference_document"}).join(numbers, "reference_document")
    return rows.drop("reference_document")


def _check_same_text(a: Result, b: Result, spans: pl.DataFrame, documents: pl.DataFrame) -> bool:
    """Raises unless they scored the same text. Returns whether the tokens are the same too."""
    has_same_tokens = all(spans[n].equals(spans[f"reference_{n}"]) for n in ("tokens", "bytes"))
    has_same_windows = (a.protocol, a.context, a.stride) == (b.protocol, b.context, b.stride)
    if has_same_tokens and has_same_windows:
        return True
    # Equal counts do not show that the same tokens were left out, unless hardly any were.
    left_out = documents.select(pl.max_horizontal(pl.col("^.*tokens_left_out$")).max()).item()
    unshared = (documents["bytes"] - documents["reference_bytes"]).abs().sum()
    if left_out > 1 or unshared > _MOST_UNSHARED * int(documents["reference_bytes"].sum()):
        if a.outdated != b.outdated:
            raise InputError(
                f"{a.model} and {b.model} did not score the same text, and the result of "
                f"{(a if a.outdated else b).model} is outdated. Run its job again."
            )
        if a.emitted.emitted_tokens and not left_out:
            raise InputError(
                f"{a.model} and {b.model} did not score the same text: their chat templates keep "
                "different parts of the turns, such as earlier reasoning. Give both one template."
            )
        raise InputError(
            f"{a.model} and {b.model} did not score the same text: one left out "
            f"{a.tokens_left_out:,} tokens, and the other {b.tokens_left_out:,}. Score both "
            "with a protocol that leaves none out, such as sliding, and without max_windows."
        )
    return has_same_tokens
