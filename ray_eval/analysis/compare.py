"""Compares two stored results, without scoring anything."""

import json
import math
import os
from dataclasses import dataclass
from typing import TypeVar

import polars as pl

from ray_eval.analysis.pairable import (
    READING,
    WINDOWS,
    are_of_one_corpus,
    differences,
    unlike_settings,
)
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
from ray_eval.core.errors import InputError, suggest
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.engines import catalog
from ray_eval.measures.turn_parts import OF_TEXT
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.stats.withholding import withheld
from ray_eval.store.columns import Record, Row
from ray_eval.store.identity import selection_of, slot_of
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
from ray_eval.store.views import fullest, with_earlier_text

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
_Pair = tuple[ViewedResult, ViewedResult]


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
    stored = with_earlier_text(stored)
    references = _find(a, stored)
    candidates = _find(b, stored)
    if a == b and len(references) > 1:
        raise _ambiguous(references)
    return [compare_results(*pair, store) for pair in _match(references, candidates)]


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


def _find(name: str, stored: pl.DataFrame) -> list[ViewedResult]:
    """Returns the results of the model with this name, or else the one whose id begins so."""
    rows = fullest(stored.filter(model=name))
    is_id = rows.is_empty()
    if is_id and name:
        rows = stored.filter(pl.col("evaluation_id").str.starts_with(name))
    if rows.is_empty():
        cure = suggest(name, set(stored["model"])) if len(stored) else "It is empty."
        raise InputError(f"The store has no evaluation or model {name!r}. {cure}")
    by_id = {result.evaluation_id: result for result in ViewedResult.from_frame(rows)}
    results = list(by_id.values())
    if is_id and len(results) > 1:
        raise _ambiguous(results)
    return results


def _match(references: list[ViewedResult], candidates: list[ViewedResult]) -> list[_Pair]:
    """Pairs the results that can be compared. Raises if none can, or if one has two partners."""
    every = [(a, b) for a in references for b in candidates]
    if len(every) > 1:  # two results may share documents whatever their corpora are called
        every = [(a, b) for a, b in every if are_of_one_corpus(a, b)]
    if not every:
        raise InputError(
            f"{references[0].model} and {candidates[0].model} have no corpus in common. Score both "
            "in one job."
        )
    pairs = _most_alike([(a, b) for a, b in every if not _obstacles(a, b)])
    if not pairs:
        a, b = min(every, key=lambda pair: len(_obstacles(*pair)))
        cure = "Score both in one job"
        if a.context != b.context:
            cure += f", with --context {min(a.context, b.context)}"
        obstacles = "; ".join(_obstacles(a, b))
        raise InputError(f"{a.model} and {b.model} differ in settings: {obstacles}. {cure}.")

    pairs = _prefer_one_reading(_prefer_current(pairs))
    partners = [[b for a, b in pairs if a is reference] for reference in references]
    partners += [[a for a, b in pairs if b is candidate] for candidate in candidates]
    for results in partners:
        if len(results) > 1:
            raise _ambiguous(results)
    return pairs


def _most_alike(pairs: list[_Pair]) -> list[_Pair]:
    """Keeps, for each corpus, the pairs with equal text and equal windows, where it has any.

    Failing equal text, each side has the text that it was last scored on.
    """

    def likeness(pair: _Pair) -> tuple[bool, bool, bool]:
        a, b = pair
        has_same_text = a.corpus_fingerprint == b.corpus_fingerprint
        return has_same_text, selection_of(a) == selection_of(b), not differences(a, b, WINDOWS)

    # A corpus may go by another name on each side, so a pair must be the best under both.
    best: dict[tuple[int, str], tuple[bool, bool, bool]] = {}
    last: dict[tuple[int, str], str] = {}
    for pair in pairs:
        for side, result in enumerate(pair):
            key = side, result.corpus
            if key not in best or likeness(pair) >= best[key]:
                best[key] = likeness(pair)
                last[key] = result.corpus_fingerprint

    def is_kept(pair: _Pair) -> bool:
        sides = [((side, result.corpus), result) for side, result in enumerate(pair)]
        is_last = all(last[key] == result.corpus_fingerprint for key, result in sides)
        is_best = all(best[key] == likeness(pair) for key, _ in sides)
        return is_best and (likeness(pair)[0] or is_last)

    return list(filter(is_kept, pairs))


def _prefer_current(pairs: list[_Pair]) -> list[_Pair]:
    """Keeps, for each corpus and protocol, the pairs that have the fewest outdated results."""

    def outdated(pair: _Pair) -> int:
        return sum(result.outdated is not None for result in pair)

    groups: dict[object, list[_Pair]] = {}
    for a, b in pairs:
        groups.setdefault((a.corpus, a.windowing, b.corpus, b.windowing), []).append((a, b))
    kept = []
    for group in groups.values():
        fewest = min(map(outdated, group))
        kept += [pair for pair in group if outdated(pair) == fewest]
    return kept


def _prefer_one_reading(pairs: list[_Pair]) -> list[_Pair]:
    """Chooses among pairs that differ only in their tokenizers, as after a gate that lent one.

    It prefers one tokenizer on both sides, and then each model's own.
    """

    def merit(pair: _Pair) -> tuple[bool, int]:
        a, b = pair
        own = sum(one.tokenizer == one.model_source for one in pair)
        return a.tokenizer_fingerprint == b.tokenizer_fingerprint, own

    def others(pair: _Pair) -> object:
        return tuple((slot_of(one), one.revision, one.corpus_fingerprint) for one in pair)

    best: dict[object, tuple[bool, int]] = {}
    for pair in pairs:
        best[others(pair)] = max(best.get(others(pair), (False, 0)), merit(pair))
    return [pair for pair in pairs if merit(pair) == best[others(pair)]]


def _obstacles(a: Result, b: Result) -> list[str]:
    """Describes the differences that forbid a comparison."""
    if (a.revision, a.quantization) == (b.revision, b.quantization):
        return differences(a, b, READING)  # one model may be compared under two protocols
    return unlike_settings(a, b)


def _ambiguous(results: list[ViewedResult]) -> InputError:
    lines = ["Several evaluations match. Give the id of one:"]
    for one in results:
        words = [one.model, one.corpus, one.protocol, one.context, one.stride]
        words += [one.engine, one.dtype, one.engine_options]
        if one.tokenizer != one.model_source:
            words.append(f"tokenizer {one.tokenizer}")
        if one.outdated:
            words.append("(outdated)")
        settings = " ".join(str(word) for word in words if word not in (None, "{}"))
        lines.append(f"  {one.evaluation_id}  {one.created_at:%Y-%m-%d %H:%M}  {settings}")
    return InputError("\n".join(lines))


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
