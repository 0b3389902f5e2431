"""Gives each of a gate's stored comparisons this job's names, a verdict and a rank."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from ray_eval.analysis.compare import quantization_notes
from ray_eval.analysis.pairing import paired_metrics, paired_questions, with_own_levels
from ray_eval.engines import catalog
from ray_eval.measures.divergence.servers import judge_server, sampled_from
from ray_eval.measures.divergence.verdicts import accuracy_checks, judge, worst
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.kv_cache import cache_size
from ray_eval.models.sources import size_on_disk
from ray_eval.spec.job import Gate
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.intervals import Estimate, cluster_sums
from ray_eval.stats.paired import holm, p_value, paired_mean
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import Pair, check_domains
from ray_eval.stopping.verdict import guard_note
from ray_eval.store.columns import Interval
from ray_eval.store.files import StoreError
from ray_eval.store.records import Comparison, PairedAnswers, PairedDomain, Result, TemplateCheck
from ray_eval.store.store import Store

_VERSIONS = (
    "These were scored with different library versions. Use --rescore to compare them fairly."
)
_LONG_ROPE = (
    "Engines differ in how they scale a LongRoPE model's short windows at this context, and the "
    "KLD counts that too. Use one engine for both sides, or a context below the model's original "
    "length."
)
_BUILDS = (
    "These were scored with different builds of one engine, which round differently. Use --rescore "
    "to compare them fairly."
)


def judge_pairs(
    gate: Gate, pairs: list[Pair], store: Store, run_id: str, is_whole: bool
) -> list[Comparison]:
    """Stores and returns the comparisons, by corpus and protocol, and then by rank.

    `is_whole` says that nothing failed, so that every domain of the gate must have text.
    """
    domains = {pair.id: domains_of(pair.id, store) for pair in pairs}
    if is_whole:
        check_domains(gate, {one.domain for of_pair in domains.values() for one in of_pair})

    sides = {side.id for pair in pairs for side in (pair.reference, pair.candidate)}
    results = {one.evaluation_id: one for one in store.each(store.result, sides) if one}
    groups: dict[tuple[str, str], list[Comparison]] = {}
    for pair in pairs:
        comparison = replace(_comparison_of(pair, results, store), run_id=run_id)
        if not pair.is_noise_floor:
            comparison = _judged(comparison, domains[pair.id], gate, store)
        groups.setdefault((pair.reference.id, comparison.corpus), []).append(comparison)

    comparisons = []
    for group in groups.values():
        ranked = _ranked([one for one in group if not one.is_noise_floor], store)
        ranked += [one for one in group if one.is_noise_floor]
        if _versions_differ(ranked):
            ranked = [replace(one, notes=(*one.notes, _VERSIONS)) for one in ranked]
        elif _builds_differ(ranked, results):
            ranked = [replace(one, notes=(*one.notes, _BUILDS)) for one in ranked]
        comparisons += ranked
    for comparison in comparisons:
        store.write_comparison(comparison.to_row())
    return comparisons


def domains_of(comparison_id: str, store: Store) -> list[PairedDomain]:
    return PairedDomain.from_frame(store.read_table("comparison_domains", comparison_id))


def questions_in(comparison: Comparison, store: Store) -> pl.DataFrame:
    """Returns both sides' answers to the questions that a gate compared them on."""
    documents = store.read_table("comparison_documents", comparison.comparison_id)
    return paired_questions(comparison.reference_id, comparison.evaluation_id, documents, store)


def generated_in(comparison: Comparison, store: Store) -> pl.DataFrame | None:
    key = comparison.comparison_id
    has_table = store.has_table("generated_tokens", key)
    return store.read_table("generated_tokens", key) if has_table else None


def overall_verdict(comparisons: Sequence[Comparison]) -> str:
    return worst([comparison.verdict for comparison in comparisons])


def weight_size(checkpoint: Checkpoint) -> int | None:
    """It is unknown if the engine quantizes them as it loads them."""
    if checkpoint.quantization and not checkpoint.config.get("quantization_config"):
        return None
    return checkpoint.own.weight_bytes if checkpoint.own else size_on_disk(checkpoint.weights)


def _comparison_of(pair: Pair, results: dict[str, Result], store: Store) -> Comparison:
    """Returns the stored comparison under this job's names, without an earlier job's verdict."""
    reference = pair.reference
    candidate = pair.candidate
    server = candidate.checkpoint.server
    stored = store.comparison(pair.id)
    sides = [results[side.id] for side in (reference, candidate) if side.id in results]
    if stored is None or (pair.scores_corpus and len(sides) < 2):
        raise StoreError(f"The comparison of {pair} went missing. Run the job again.")
    comparison = replace(
        stored,
        **pair.record(),
        reference_size=weight_size(reference.checkpoint),
        size=weight_size(candidate.checkpoint),
        reference_cache_size=_cache_size(reference),
        cache_size=_cache_size(candidate),
        full_context_share=sides[1].full_context_share if pair.scores_corpus else None,
        reference_engine_options=json.dumps(reference.options, sort_keys=True),
        engine_options=json.dumps(candidate.options, sort_keys=True),
        notes=_notes(reference, candidate),
        probe_noise=server.snapshot.noise if server else None,
        verdict=None,
        checks=None,
        tokens_needed=None,
        rank=None,
        tied_with=None,
    )
    if comparison.is_sample:
        comparison = replace(comparison, paired=with_own_levels(comparison.paired, *sides))
    if comparison.is_task and comparison.has_results:
        answers = PairedAnswers.from_row(paired_answers(questions_in(comparison, store)))
        comparison = replace(comparison, answers=answers)
    if comparison.has_results and candidate.corpus.grader:
        documents = store.read_table("comparison_documents", comparison.comparison_id)
        metrics = paired_metrics(sides[0], sides[1], documents, store)
        comparison = replace(comparison, metrics=metrics)
    return comparison


def _notes(*sides: Evaluation) -> tuple[str, ...]:
    notes = quantization_notes(*((side.engine, side.checkpoint.quantization) for side in sides))
    is_mixed = len({side.engine for side in sides}) > 1
    if is_mixed and any(side.crosses_long_rope for side in sides):
        return (*notes, _LONG_ROPE)
    return notes


def _judged(
    comparison: Comparison, domains: list[PairedDomain], gate: Gate, store: Store
) -> Comparison:
    if comparison.is_served:
        comparison = _judged_as_server(comparison, domains, gate, store)
    else:
        turn_parts = comparison.turn_parts or ()
        of_accuracy = accuracy_checks(gate, comparison)
        verdict = judge(gate, comparison.paired, domains, of_accuracy, turn_parts)
        comparison = replace(comparison, **verdict._asdict())
    if comparison.is_sample and comparison.verdict == "pass":
        comparison = replace(comparison, notes=(*comparison.notes, guard_note()))
    return comparison


def _judged_as_server(
    comparison: Comparison, domains: list[PairedDomain], gate: Gate, store: Store
) -> Comparison:
    key = comparison.comparison_id
    generated = generated_in(comparison, store)
    if generated is not None:
        comparison = replace(comparison, sampled=sampled_from(generated))
    templates = None
    if store.has_table("template_checks", key):
        templates = TemplateCheck.from_frame(store.read_table("template_checks", key))
    return judge_server(gate, comparison, domains, generated, templates)


def _cache_size(side: Evaluation) -> int | None:
    return cache_size(side.checkpoint, side.engine, side.dtype, side.windowing.context)


def _versions_differ(comparisons: list[Comparison]) -> bool:
    """Says whether a library has two versions. One that only some engines use does not count."""
    versions: set[tuple[str, str]] = set()
    for comparison in comparisons:
        for libraries in comparison.versions, comparison.reference_versions:
            versions.update(json.loads(libraries or "{}").items())
    return len(versions) > len(dict(versions))


def _builds_differ(comparisons: list[Comparison], results: dict[str, Result]) -> bool:
    reference = results.get(comparisons[0].reference_id)
    sides: list[Comparison | Result] = [*comparisons, *filter(None, [reference])]
    builds = {
        (side.engine, build)
        for side in sides
        for build in catalog.named(side.engine).builds_in(side.method or "")
    }
    return len(builds) > len(dict(builds))


def _ranked(comparisons: list[Comparison], store: Store) -> list[Comparison]:
    """Ranks by KLD. Two are tied unless a paired test, with Holm's correction, tells them apart."""
    ordered = sorted(comparisons, key=_closeness)
    ties: list[list[int]] = [[] for _ in ordered]
    if len(ordered) > 1:
        spans = [_weighted_spans(comparison.comparison_id, store) for comparison in ordered]
        pairs = list(itertools.combinations(range(len(ordered)), 2))
        p_values = [
            _unpaired_p_value(ordered[a].either_kld, ordered[b].either_kld)
            if ordered[a].is_served or ordered[b].is_served
            else _p_value_of_klds(spans[a], spans[b])
            for a, b in pairs
        ]
        significant = holm(p_values)
        for (a, b), is_significant in zip(pairs, significant, strict=True):
            if not is_significant:
                ties[a].append(b + 1)
                ties[b].append(a + 1)
    return [
        replace(comparison, rank=number + 1, tied_with=tuple(ties[number]))
        for number, comparison in enumerate(ordered)
    ]


def _closeness(comparison: Comparison) -> tuple[bool, float]:
    kld = comparison.either_kld.value
    return kld is None, kld or 0


def _unpaired_p_value(lower: Interval, higher: Interval) -> float | None:
    """Each server generates its own text. The errors are read off the ends that face each other."""
    if lower.value is None or lower.high is None or higher.value is None or higher.low is None:
        return None
    error = math.hypot(lower.high - lower.value, higher.value - higher.low) / 1.96
    return p_value(Estimate(higher.value - lower.value, error, freedom=math.inf))


def _weighted_spans(comparison_id: str, store: Store) -> pl.DataFrame:
    weights = store.read_table("comparison_documents", comparison_id).select("document", "weight")
    columns = ["document", "span", "tokens", "bytes", "kld_sum"]
    spans = store.read_table("comparison_spans", comparison_id, columns)
    return spans.join(weights, "document", maintain_order="left")


def _p_value_of_klds(a: pl.DataFrame, b: pl.DataFrame) -> float | None:
    """Tests on the documents that both scored. The smaller sample lies within the larger."""
    both = a.join(b, ["document", "span"], maintain_order="left")
    _, sums = cluster_sums(both.with_columns(weight=pl.max_horizontal("weight", "weight_right")))
    return p_value(paired_mean(sums("kld_sum") - sums("kld_sum_right"), sums("tokens")))
