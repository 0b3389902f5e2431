"""The end of a gate: each stored comparison gets this job's names, verdict and rank."""

import itertools
import json

import polars as pl

from ray_eval.analysis.answers import questions_in
from ray_eval.analysis.verdicts import judge
from ray_eval.models.sources import size_on_disk
from ray_eval.spec.job import Gate
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.intervals import cluster_sums
from ray_eval.stats.paired import holm, p_value, paired_mean
from ray_eval.steps.pairs import Pair, check_domains, own_measures
from ray_eval.store.store import Row, Store, is_sample, is_task

_GGUF = (
    "GGUF weights are dequantized: this measures the quantized weights, not llama.cpp's kernels."
)
_SPANS = ["document", "span", "tokens", "bytes", "kld_sum"]
_VERSIONS = (
    "These were scored with different library versions. Use --rescore to compare them fairly."
)


def judge_pairs(gate: Gate, pairs: list[Pair], store: Store, is_whole: bool) -> list[Row]:
    """The rows of `comparisons`, by corpus and protocol, and then by rank."""
    domains = {
        pair.id: store.read_table("comparison_domains", pair.id).to_dicts() for pair in pairs
    }
    if is_whole:
        check_domains(gate, {row["domain"] for rows in domains.values() for row in rows})

    groups: dict[tuple[str, str], list[Row]] = {}
    for pair in pairs:
        row = (store.comparison(pair.id) or {}) | pair.record() | _facts(pair)
        row |= dict.fromkeys(["verdict", "checks", "tokens_needed", "rank", "tied_with"])
        both = (store.result(one.id) for one in (pair.reference, pair.candidate))
        if is_sample(row) and len(results := list(filter(None, both))) == 2:
            row |= own_measures(*results)
        if is_task(row):
            row |= paired_answers(questions_in(row, store))
        if not pair.is_noise_floor:
            row |= judge(gate, row, domains[pair.id])
        groups.setdefault((pair.reference.id, row["corpus"]), []).append(row)
    rows = []
    for group in groups.values():
        group.sort(key=lambda row: (row["is_noise_floor"], row["kld"]))
        _rank([row for row in group if not row["is_noise_floor"]], store)
        if _spans_versions(group):
            for row in group:
                row["notes"].append(_VERSIONS)
        rows += group
    for row in rows:
        store.write_comparison(row)
    return rows


def notes_on(*quantizations: str | None) -> list[str]:
    return [_GGUF] if "gguf" in quantizations else []


def _spans_versions(rows: list[Row]) -> bool:
    """A library that only one engine uses is no difference."""
    listed = (json.loads(row[side]) for row in rows for side in ("versions", "reference_versions"))
    versions = {item for libraries in listed for item in libraries.items()}
    return len(versions) > len(dict(versions))


def _facts(pair: Pair) -> Row:
    theirs, ours = pair.reference.checkpoint, pair.candidate.checkpoint
    return {
        "reference_size": theirs.own.weight_bytes if theirs.own else size_on_disk(theirs.weights),
        "size": ours.own.weight_bytes if ours.own else size_on_disk(ours.weights),
        "notes": notes_on(theirs.quantization, ours.quantization),
    }


def _rank(ordered: list[Row], store: Store) -> None:
    """Two are tied unless their KLDs differ, paired, after a correction for the number of pairs."""
    for rank, row in enumerate(ordered, start=1):
        row |= {"rank": rank, "tied_with": []}
    if len(ordered) < 2:
        return
    spans = [_weighted_spans(row["comparison_id"], store) for row in ordered]
    meetings = list(itertools.combinations(range(len(ordered)), 2))
    differ = holm([_p_of_unlike_klds(spans[a], spans[b]) for a, b in meetings])
    for a, b in itertools.compress(meetings, (not flag for flag in differ)):
        ordered[a]["tied_with"].append(b + 1)
        ordered[b]["tied_with"].append(a + 1)


def _weighted_spans(key: str, store: Store) -> pl.DataFrame:
    weights = store.read_table("comparison_documents", key).select("document", "weight")
    spans = store.read_table("comparison_spans", key, _SPANS)
    return spans.join(weights, "document", maintain_order="left")


def _p_of_unlike_klds(a: pl.DataFrame, b: pl.DataFrame) -> float | None:
    """On the documents that both scored. The smaller sample lies within the larger."""
    both = a.join(b, ["document", "span"], maintain_order="left")
    _, by = cluster_sums(both.with_columns(weight=pl.max_horizontal("weight", "weight_right")))
    return p_value(paired_mean(by("kld_sum") - by("kld_sum_right"), by("tokens")))
