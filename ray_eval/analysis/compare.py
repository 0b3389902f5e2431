"""Compares two stored results, without scoring anything."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import polars as pl

from ray_eval.analysis.pairing import (
    FlippedQuestion,
    are_chats,
    as_judged,
    flipped_questions,
    of_part,
    paired_metrics,
    paired_questions,
    paired_spans,
    why_partly_compared,
    with_own_levels,
)
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.engines import catalog
from ray_eval.measures.turn_parts import OF_TEXT
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.stats.withholding import withheld
from ray_eval.store.columns import Interval, Record, Row
from ray_eval.store.records import (
    UNKNOWN,
    Comparison,
    Paired,
    PairedAnswers,
    PairedDomain,
    PairedTurnPart,
    Result,
    ViewedResult,
)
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
class RunScore(Record):
    model: str
    evaluation_id: str
    score: float | None


@dataclass(frozen=True, kw_only=True)
class PairedMember(Record):
    corpus: str
    measure: str
    reference_score: float
    score: float
    score_delta: Interval
    p_value: float | None
    is_flagged: bool


@dataclass(frozen=True, kw_only=True)
class Compared(Comparison):
    """Holds a row of `compare`, which is not stored."""

    domains: tuple[PairedDomain, ...] = ()
    moved_most: tuple[MovedDocument, ...] = ()
    flipped: tuple[FlippedQuestion, ...] | None = None
    reference_bytes_per_token: float
    bytes_per_token: float
    is_on_all_parts: bool = False

    reference_step: int | None = None
    step: int | None = None
    reference_runs: tuple[RunScore, ...] = ()
    runs: tuple[RunScore, ...] = ()
    runs_left_out: tuple[str, ...] = ()
    later_step: int | None = None
    runs_behind: tuple[str, ...] = ()
    is_one_model: bool = False
    is_one_recipe: bool = False
    seed_noise: float | None = None
    is_within_seed_noise: bool | None = None
    run_share: float | None = None
    runs_needed: int | None = None
    documents_needed: int | None = None
    needs_both: bool = False

    suite: str | None = None
    reference_score: float | None = None
    score: float | None = None
    score_delta: Interval = UNKNOWN
    members: tuple[PairedMember, ...] | None = None
    is_above_chance: bool | None = None

    @property
    def is_of_recipes(self) -> bool:
        """Says whether its intervals allow for the luck of a run."""
        return len(self.reference_runs) + len(self.runs) > 2

    @property
    def estimates(self) -> dict[str, Interval]:
        """A suite of texts has its score in `bpb_delta` too, which is the name to show."""
        return {"score_delta": self.score_delta if self.is_task else UNKNOWN} | super().estimates

    @property
    def score_measure(self) -> str:
        """Names the change in the measure that models are ranked by."""
        if not self.is_task:
            return "bpb_delta"
        return "score_delta" if self.suite else "acc_delta"

    @property
    def deciding_measure(self) -> str:
        """Names the measure that `deciding_p_value` tests. Only a chat's text has bytes."""
        is_known = self.estimates[self.score_measure].value is not None
        return self.score_measure if is_known and not self.is_on_all_parts else "ppl_ratio"


def compare_results(a: Result, b: Result, store: Store, *, is_text_only: bool = False) -> Compared:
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
    moved = moved_most(documents)
    if a.is_withheld or b.is_withheld:
        paired = without_byte_measures(paired)
        domains = tuple(map(without_byte_measures, domains))
        moved = tuple(map(without_byte_measures, moved))

    answers = PairedAnswers()
    flipped = None
    if b.is_task:
        questions = paired_questions(a.evaluation_id, b.evaluation_id, documents, store)
        answers = PairedAnswers.from_row(paired_answers(questions))
        flipped = flipped_questions(questions)

    notes = notes_on(a, b, has_same_tokens, len(documents))
    left_out = why_partly_compared(spans, a, b) if has_same_tokens else None
    return replace(
        with_names_and_settings(a, b, paired),
        answers=answers,
        metrics=paired_metrics(a, b, documents, store),
        share_scored=share,
        notes=(*notes, left_out) if left_out else notes,
        turn_parts=turn_parts,
        is_on_all_parts=bool(turn_parts),
        domains=domains,
        moved_most=moved,
        flipped=flipped,
    )


def with_names_and_settings(a: Result, b: Result, paired: Paired) -> Compared:
    """Returns a row with both sides' names and settings."""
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


def moved_most(documents: pl.DataFrame) -> tuple[MovedDocument, ...]:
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


def without_byte_measures(record: _R) -> _R:
    return type(record).from_row(withheld(record.to_row()))


def notes_on(a: Result, b: Result, has_same_tokens: bool, shared: int | None) -> tuple[str, ...]:
    notes = []
    is_partial = shared is not None and shared < max(a.documents, b.documents)
    if is_partial and a.corpus_fingerprint != b.corpus_fingerprint:
        notes.append(
            f"They are compared on the {shared:,} documents that they share. {a.model} scored "
            f"{a.documents:,}, and {b.model} {b.documents:,}."
        )
    is_filled = a.full_context_share or b.full_context_share  # or else it made no difference
    if a.context != b.context and a.model != b.model and is_filled:
        notes.append(
            f"{a.model} had a context of {a.context:,} tokens, and {b.model} of {b.context:,}. "
            f"To give both the same, score them with --context {min(a.context, b.context)}."
        )
    if not has_same_tokens:
        notes += [_DIFFERENT_TOKENS, *_disagreement(a, b)]
        if are_chats(a, b):
            notes.append("That leaves out their tool calls and ends of turn, which have no bytes.")
    if isinstance(b, ViewedResult) and b.is_earlier_text:
        notes.append("This is the corpus's earlier text.")
    notes += outdated_among([a, b])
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


def outdated_among(results: Iterable[Result]) -> list[str]:
    return [
        f"The result of {one.model} is outdated: {one.outdated}." for one in results if one.outdated
    ]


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
