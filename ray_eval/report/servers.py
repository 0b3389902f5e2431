"""Shows where a server and its reference part: by domain, by context, and token by token."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ray_eval.analysis.gate import domains_of, generated_in
from ray_eval.measures.divergence.servers import sampled_from
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Table, shortened, table
from ray_eval.report.formats import MEASURES, percent, span
from ray_eval.report.tokens import in_context
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.records import UNKNOWN, Comparison, Paired, Sampled
from ray_eval.store.store import Store

_MOST_DOMAINS = 12
_WORST_TOKENS = 5
_OF_CORPUS = ("ppl_ratio", "top1_agreement")


def server_tables(comparison: Comparison, store: Store) -> Iterator[Table]:
    key = comparison.comparison_id
    generated = generated_in(comparison, store)
    domains = {one.domain or NO_DOMAIN: one.paired for one in domains_of(key, store)}
    if len(domains) > 1:
        sampled = _sampled_by(pl.col("domain").fill_null(NO_DOMAIN), generated)
        worst_first = sorted(domains, key=lambda name: -_kld(sampled.get(name)))
        rows = _breakdown("domain", {name: name for name in worst_first}, domains, sampled)
        yield shortened(rows, _MOST_DOMAINS)

    positions = store.rows("comparison_positions", key)
    of_corpus = {row["context_from"]: Paired.from_row(row) for row in positions}
    by_context = sampled_by_context(comparison, store)
    labels = {first: span(first, 2 * first - 1) for first in sorted(of_corpus | by_context)}
    yield _breakdown("context", labels, of_corpus, by_context)

    if generated is not None:
        worst = generated.sort("sampled_kld", descending=True, maintain_order=True)
        yield _worst_tokens("generated", worst)
    if comparison.has_results:
        yield _worst_tokens("corpus", store.read_table("worst_tokens", key))


def sampled_by_context(comparison: Comparison, store: Store) -> dict[int, Sampled]:
    """Returns them by the least context of each range, which is a power of two."""
    first = (2 ** (pl.col("context") + 0.5).log(2).floor()).cast(pl.Int64)
    return dict(sorted(_sampled_by(first, generated_in(comparison, store)).items()))


def _sampled_by(group: pl.Expr, generated: pl.DataFrame | None) -> dict[Any, Sampled]:
    if generated is None:
        return {}
    return {name: sampled_from(rows) for (name,), rows in generated.group_by(group=group)}


def _kld(sampled: Sampled | None) -> float:
    return (sampled.sampled_kld.value or 0) if sampled else 0


def _breakdown(
    header: str,
    labels: Mapping[Any, str],
    of_corpus: Mapping[Any, Paired],
    sampled: Mapping[Any, Sampled],
) -> Table:
    """Has columns only for what this server gives."""
    known = [
        measure
        for measure in _OF_CORPUS
        if any(paired.estimates[measure].value is not None for paired in of_corpus.values())
    ]
    rows = []
    for key, label in labels.items():
        estimates = of_corpus[key].estimates if key in of_corpus else {}
        row = [cells.name(label)]
        row += [cells.measured(estimates.get(measure, UNKNOWN), measure) for measure in known]
        if sampled:
            own = sampled.get(key, Sampled())
            row += [
                cells.measured(own.sampled_kld, "sampled_kld"),
                cells.counted(own.sampled_tokens),
            ]
        rows.append(row)
    headers = [header, *(MEASURES[measure].title for measure in known)]
    if sampled:
        headers += [MEASURES["sampled_kld"].title, "generated"]
    return table(headers, rows, folding=tuple(range(len(headers))), title=f"By {header}")


def _worst_tokens(kind: str, tokens: pl.DataFrame) -> Table:
    rows = []
    for token in tokens.head(_WORST_TOKENS).to_dicts():
        text = in_context(token)
        chances = [math.exp(-token[name]) for name in ("reference_nll", "nll")]
        figures = [Cell(percent(chance), value=chance) for chance in chances]
        rows.append([cells.name(token["document_id"]), cells.name(text, style="code"), *figures])
    headers = "document", f"worst {kind} tokens, in ⟦⟧", "reference", "server"
    title = f"The {kind} tokens whose probabilities differ most"
    return table(headers, rows, names=2, folding=(0, 1), title=title)
