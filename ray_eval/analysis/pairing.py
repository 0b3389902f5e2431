"""Puts two stored results side by side, on the documents that both scored."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ray_eval.analysis.pairable import shared_documents
from ray_eval.analysis.texts import question_texts
from ray_eval.core.errors import InputError
from ray_eval.corpus.segments import EMITTED_PARTS, TurnPart
from ray_eval.measures.turn_parts import GROSS_RATIOS, PART_DOMAINS
from ray_eval.stats.answers import IS_FLIPPED, IS_RIGHT, side_by_side
from ray_eval.stats.changes import change
from ray_eval.stats.intervals import named
from ray_eval.stats.metrics import change_of
from ray_eval.store.columns import Record, Row, intervals
from ray_eval.store.questions import stored_questions, stored_values
from ray_eval.store.records import Paired, PairedMetric, Result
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
    question: str | None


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


def are_chats(a: Result, b: Result) -> bool:
    """Says whether both scored the other parts of a chat's turns beside its text."""
    return a.emitted.emitted_tokens is not None and b.emitted.emitted_tokens is not None


def as_judged(sums: pl.DataFrame, a: Result, b: Result) -> pl.DataFrame:
    """Returns the sums that are compared: in chats, the text and each part that both have alike."""
    if not are_chats(a, b):
        return sums

    def total(name: str, side: str = "") -> pl.Expr:
        parts = [part for part in EMITTED_PARTS if not part.is_text]
        shared = [pl.when(_is_alike(part)).then(f"{side}{part.label}_{name}") for part in parts]
        return pl.sum_horizontal(f"{side}{name}", *shared)

    # Only the text has bytes, so both sides get the candidate's tokens as their size.
    size = total("tokens")
    return sums.with_columns(
        nll=total("nll"),
        reference_nll=total("nll", "reference_"),
        tokens=size,
        bytes=size,
        reference_bytes=size,
    )


def of_part(sums: pl.DataFrame, part: TurnPart) -> pl.DataFrame:
    """Returns the sums of one part of a chat's turns, where both have it alike."""
    size = pl.col(f"{part.label}_tokens")
    return sums.filter(_is_alike(part), size > 0).with_columns(
        nll=f"{part.label}_nll",
        reference_nll=f"reference_{part.label}_nll",
        tokens=size,
        bytes=size,
        reference_bytes=size,
    )


def broken_parts(spans: pl.DataFrame, a: Result, b: Result, alpha: float) -> dict[str, Row]:
    """Returns the change in each part of a chat's turns that looks broken, by its `domain`.

    Its p-value is that of a rise beyond the gross ratio.
    """
    if not are_chats(a, b):
        return {}
    changes = {}
    for part, gross in GROSS_RATIOS.items():
        allowed = pl.col("reference_nll") + math.log(gross) * pl.col("tokens")
        own = of_part(spans, part).with_columns(reference_nll=allowed)
        if (own["weight"].dot(own["nll"] - own["reference_nll"]) or 0) > 0:
            excess = change(own, 0, alpha)
            ratio = {end: excess[end] and excess[end] * gross for end in intervals("ppl_ratio")}
            changes[PART_DOMAINS[part]] = excess | ratio
    return changes


def why_partly_compared(spans: pl.DataFrame, a: Result, b: Result) -> str | None:
    """Names what one of them scored of a chat, and `as_judged` leaves out."""
    if (a.emitted.emitted_tokens is None) != (b.emitted.emitted_tokens is None):
        earlier = b if a.emitted.emitted_tokens else a
        return (
            f"Only the text is compared, since the result of {earlier.model} has no tool calls or "
            "ends of turn. Run its job again."
        )
    # Markup is the template's own, so no harm to it is missed where the other has none.
    if spans.select(_is_alike(TurnPart.END_OF_TURN).all()).item():
        return None
    return (
        f"{a.model} and {b.model} write some tool calls or ends of turn differently, so those are "
        "left out. Give both one chat template and tokenizer."
    )


def answers_side_by_side(
    reference_id: str, candidate_id: str, documents: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Returns both sides' answers to the questions that `documents` lists."""
    reference = stored_questions(store, reference_id)
    return _beside(reference, stored_questions(store, candidate_id), documents)


def paired_questions(
    reference_id: str, candidate_id: str, documents: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Adds to the answers the text of each `question` that flipped, where the store has it."""
    both = answers_side_by_side(reference_id, candidate_id, documents, store)
    result = store.result(candidate_id)
    texts = question_texts(result, both.filter(IS_FLIPPED)["document"], store) if result else {}
    return both.with_columns(question=pl.Series(map(texts.get, both["document"]), dtype=pl.String))


def paired_metrics(
    a: Result, b: Result, documents: pl.DataFrame, store: Store
) -> tuple[PairedMetric, ...] | None:
    """Compares the own metrics that both have. One that is no mean needs the same questions."""
    if a.metrics is None or b.metrics is None:
        return None
    of_a = {one.metric: one for one in a.metrics}
    reference, candidate = (stored_values(store, one.evaluation_id) for one in (a, b))
    is_one_text = a.corpus_fingerprint == b.corpus_fingerprint
    paired = []
    for own in b.metrics:
        if own.metric not in of_a:
            continue
        theirs = of_a[own.metric]
        row = own.to_row() | {"reference_value": theirs.value}
        is_own = pl.col("metric") == own.metric
        both = _beside(reference.filter(is_own), candidate.filter(is_own), documents)
        row["is_mean"] = own.is_mean and theirs.is_mean
        if not own.is_by_size:
            both = both.with_columns(pl.col("weight") / pl.sum("weight").over("domain"))
        if row["is_mean"] and len(both):
            row["questions"] = len(both)
            before, after, weights = (
                n.to_numpy() for n in both["reference_value", "value", "weight"]
            )
            ends, row["p_value"] = change_of(before, after, weights)
            row |= named("delta", ends)
            row["reference_value"] = float(np.average(before, weights=weights))
            row["value"] = float(np.average(after, weights=weights))
        elif is_one_text and own.value is not None and theirs.value is not None:
            row["delta"] = own.value - theirs.value
        paired.append(PairedMetric.from_row(row))
    return tuple(paired)


def _beside(reference: pl.DataFrame, candidate: pl.DataFrame, shared: pl.DataFrame) -> pl.DataFrame:
    if "reference_document" in shared:  # a gate's sides have one corpus, and so one numbering
        reference = _renumbered(reference, shared)
    return side_by_side(reference, candidate, shared)


def flipped_questions(questions: pl.DataFrame) -> tuple[FlippedQuestion, ...]:
    """Returns the questions that only one side has right, with those that moved most first."""
    moved = (pl.col("answer_share") - pl.col("reference_answer_share")).abs()
    flipped = questions.filter(IS_FLIPPED)
    ordered = flipped.sort(moved, descending=True, maintain_order=True)
    return tuple(FlippedQuestion.from_frame(ordered.with_columns(is_right=IS_RIGHT)))


def with_own_levels(paired: Paired, reference: Result, candidate: Result) -> Paired:
    """Takes each side's level from its result. Samples share too few documents to tell it well."""
    paired = replace(paired, reference_bpb=reference.bpb.value, bpb=candidate.bpb.value)
    if paired.tokens is None or are_chats(reference, candidate):  # whose own is the text's alone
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


def _is_alike(part: TurnPart) -> pl.Expr:
    """Templates may drop a part or spell it differently, and its losses then say nothing."""
    name = f"{part.label}_tokens"
    is_alike = pl.col(name).fill_null(0) == pl.col(f"reference_{name}").fill_null(0)
    if part is TurnPart.END_OF_TURN:  # without its call, a turn ends at another place
        return is_alike & _is_alike(TurnPart.TOOL_CALL)
    return is_alike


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
