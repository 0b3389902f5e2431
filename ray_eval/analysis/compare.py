"""Compares two stored results, without scoring anything."""

import json
import math
import os
from dataclasses import dataclass
from typing import TypeVar

import polars as pl

from ray_eval.analysis.matching import named_pairs
from ray_eval.analysis.pairing import (
    FlippedQuestion,
    are_chats,
    as_judged,
    flipped_questions,
    of_part,
    paired_questions,
    paired_spans,
    why_partly_compared,
    with_own_levels,
)
from ray_eval.analysis.tables import Tables
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.engines import catalog
from ray_eval.measures.turn_parts import OF_TEXT
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.stats.withholding import withheld
from ray_eval.store.columns import Record, Row
from ray_eval.store.opening import open_store
from ray_eval.store.records import (
    Comparison,
    Paired,
    PairedAnswers,
    PairedDomain,
    PairedTurnPart,
    Result,
    ViewedResult,
)
from ray_eval.store.scanning import naming_damage
from ray_eval.store.store import Store

_MOVED_MOST = 10
_GGUF = (
    "GGUF weights are dequantized on torch: this measures the quantized weights, not llama.cpp's "
    "kernels."
)
_DIFFERENT_TOKENS = (
    "They scored different tokens, so their perplexities are in different units. Only bits per "
    "byte are compared."
)

_R = TypeVar("_R", bound=Record)


@dataclass(frozen=True, kw_only=True)
class MovedDocument(Record):
    document_id: str
    domain: str | None
    bytes: int
    reference_bpb: float | None
    bpb: float | None
    bits_delta: float


@dataclass(frozen=True, kw_only=True)
class Compared(Comparison):
    """Holds a row of `compare`, which is not stored."""

    domains: tuple[PairedDomain, ...]
    moved_most: tuple[MovedDocument, ...]
    flipped: tuple[FlippedQuestion, ...] | None
    reference_bytes_per_token: float
    bytes_per_token: float


def compare(a: str, b: str, out: str | os.PathLike[str] = DEFAULT_OUT) -> pl.DataFrame:
    """Compares B with A, and returns a row for each text that both scored.

    Each is a model's name or an evaluation's id. The columns are those of `comparisons`, with the
    lists `domains`, `moved_most` and `flipped`. Raises `InputError` if the two are not comparable.
    """
    return Compared.to_frame(compare_names(a, b, open_store(os.fspath(out))))


def compare_names(a: str, b: str, store: Store) -> list[Compared]:
    with naming_damage(store):
        stored = Tables(store).results.sort("created_at", "evaluation_id").collect()
    return [compare_results(*pair, store) for pair in named_pairs(a, b, stored)]


def compare_results(
    a: ViewedResult, b: ViewedResult, store: Store, *, is_text_only: bool = False
) -> Compared:
    """Of chats, it compares all that the assistant emits, unless `is_text_only`."""
    spans, documents, has_same_tokens, share = paired_spans(a, b, store)
    if not has_same_tokens:
        spans = spans.drop("tokens")
    overall = paired_measures(spans)
    by_name = {row["domain"]: row for row in by_domain(spans)}
    turn_parts = None
    if are_chats(a, b) and has_same_tokens and not is_text_only:
        judged = as_judged(spans, a, b)
        overall = _with_text(paired_measures(judged), overall)
        by_name = {
            row["domain"]: _with_text(row, by_name[row["domain"]]) for row in by_domain(judged)
        }
        turn_parts = _turn_parts(spans)
    paired = Paired.from_row(overall)
    if share < 1 and a.text_fingerprint == b.text_fingerprint:
        paired = with_own_levels(paired, a, b)
    domains = tuple(map(PairedDomain.from_row, by_name.values()))
    moved_most = _moved_most(documents)
    if a.is_withheld or b.is_withheld:
        paired = _without_byte_measures(paired)
        domains = tuple(map(_without_byte_measures, domains))
        moved_most = tuple(map(_without_byte_measures, moved_most))

    answers = PairedAnswers()
    flipped = None
    if b.is_task:
        questions = paired_questions(a.evaluation_id, b.evaluation_id, documents, store)
        answers = PairedAnswers.from_row(paired_answers(questions))
        flipped = flipped_questions(questions)

    notes = _notes(a, b, has_same_tokens, len(documents))
    left_out = why_partly_compared(spans, a, b) if has_same_tokens else None
    return Compared(
        comparison_id=digest(["compare", a.evaluation_id, b.evaluation_id])[:16],
        corpus=b.corpus,
        candidate=b.model,
        evaluation_id=b.evaluation_id,
        protocol=b.protocol,
        context=b.context,
        stride=b.stride,
        engine=b.engine,
        dtype=b.dtype,
        quantization=b.quantization,
        engine_options=b.engine_options,
        versions=b.versions,
        bytes_per_token=b.bytes / (b.tokens or 1),
        reference=a.model,
        reference_id=a.evaluation_id,
        reference_protocol=a.protocol,
        reference_context=a.context,
        reference_stride=a.stride,
        reference_engine=a.engine,
        reference_dtype=a.dtype,
        reference_quantization=a.quantization,
        reference_engine_options=a.engine_options,
        reference_versions=a.versions,
        reference_bytes_per_token=a.bytes / (a.tokens or 1),
        paired=paired,
        answers=answers,
        share_scored=share,
        notes=(*notes, left_out) if left_out else notes,
        turn_parts=turn_parts,
        domains=domains,
        moved_most=moved_most,
        flipped=flipped,
    )


def quantization_notes(*sides: tuple[str, str | None]) -> tuple[str, ...]:
    """Takes each side's engine and quantization."""
    return (_GGUF,) if any(is_dequantized(*side) for side in sides) else ()


def is_dequantized(engine: str, quantization: str | None) -> bool:
    return quantization == "gguf" and not catalog.of_result(engine).keeps_file_types


def _with_text(measures: Row, of_text: Row) -> Row:
    return measures | {name: of_text[name] for name in OF_TEXT}


def _turn_parts(spans: pl.DataFrame) -> tuple[PairedTurnPart, ...]:
    parts = {part.label: of_part(spans, part) for part in EMITTED_PARTS}
    return tuple(
        PairedTurnPart.from_row(paired_measures(own) | {"turn_part": label})
        for label, own in parts.items()
        if len(own)
    )


def _moved_most(documents: pl.DataFrame) -> tuple[MovedDocument, ...]:
    """Returns the documents that add or save the most bits."""
    bits = pl.col("nll") / math.log(2)
    reference_bits = pl.col("reference_nll") / math.log(2)
    moved = documents.with_columns(
        bits_delta=bits - reference_bits,
        bpb=bits / pl.col("bytes").replace(0, None),
        reference_bpb=reference_bits / pl.col("reference_bytes").replace(0, None),
    ).filter(pl.col("bits_delta") != 0)
    ordered = moved.sort(pl.col("bits_delta").abs(), descending=True, maintain_order=True)
    return tuple(MovedDocument.from_frame(ordered.head(_MOVED_MOST)))


def _without_byte_measures(record: _R) -> _R:
    return type(record).from_row(withheld(record.to_row()))


def _notes(a: ViewedResult, b: ViewedResult, has_same_tokens: bool, shared: int) -> tuple[str, ...]:
    notes = []
    if a.corpus_fingerprint != b.corpus_fingerprint and shared < max(a.documents, b.documents):
        notes.append(
            f"They are compared on the {shared:,} documents that they share. {a.model} scored "
            f"{a.documents:,}, and {b.model} {b.documents:,}."
        )
    if a.context != b.context and a.model != b.model:
        notes.append(
            f"{a.model} had a context of {a.context:,} tokens, and {b.model} of {b.context:,}. "
            f"To give both the same, score them with --context {min(a.context, b.context)}."
        )
    if not has_same_tokens:
        notes += [_DIFFERENT_TOKENS, *_disagreement(a, b)]
        if are_chats(a, b):
            notes.append("That leaves out their tool calls and ends of turn, which have no bytes.")
    if b.is_earlier_text:
        notes.append("This is the corpus's earlier text.")
    for result in a, b:
        if result.outdated:
            notes.append(f"The result of {result.model} is outdated: {result.outdated}.")
    notes += quantization_notes((a.engine, a.quantization), (b.engine, b.quantization))

    versions = json.loads(b.versions)
    changed = [
        f"{library} {version} and {versions[library]}"
        for library, version in json.loads(a.versions).items()
        if versions.get(library, version) != version
    ]
    if changed:
        notes.append(f"They were scored with different versions: {', '.join(changed)}.")
    return tuple(notes)


def _disagreement(a: Result, b: Result) -> list[str]:
    """Returns a note if perplexity and bits per byte favour different models."""
    if a.ppl.value is None or b.ppl.value is None or a.bpb.value is None or b.bpb.value is None:
        return []
    if (a.ppl.value - b.ppl.value) * (a.bpb.value - b.bpb.value) >= 0:
        return []
    better, worse = (a, b) if a.bpb.value < b.bpb.value else (b, a)
    return [
        f"Perplexity and bits per byte disagree: {worse.model} has the lower perplexity only "
        f"because its tokens are shorter. Go by bits per byte, where {better.model} is lower."
    ]
