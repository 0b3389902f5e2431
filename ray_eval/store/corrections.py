"""Corrects the rows of earlier formats: their intervals, and verdicts that may no longer hold.

The intervals of formats 1 and 2 were too narrow, and are computed again from the stored sums.
Correcting a row twice changes nothing, so a migration that was cut off can be redone.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from ray_eval.spec.job import NO_DOMAIN
from ray_eval.stats.estimation import source_spread
from ray_eval.stats.intervals import cluster_sums, exp, named, ratio_of_sums
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.store.columns import Row
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store

_BITS = math.log(2)
_PAIRED = ("ppl_ratio", "ppl_delta", "bpb_delta", "kld", "top1_agreement")
_JUDGED = ("p_value", "is_flagged", "verdict", "checks")
_NO_VERDICT = dict.fromkeys(["verdict", "checks"])

Correction = Callable[[Store, str, list[Row]], list[Row]]
"""Takes an id and its rows, and returns the columns to change in each."""


def may_be_corrected(column: str) -> bool:
    return column.endswith(("_low", "_high")) or column in _JUDGED


def corrections_of(table: str, version: int) -> list[Correction]:
    """Returns what a table of a store in this earlier format needs."""
    intervals = [INTERVALS[table]] if version < 3 and table in INTERVALS else []
    return [*intervals, _outdated_passes] if version < 4 and table == "comparisons" else intervals


def corrected(store: Store, corrections: list[Correction], rows: list[Row]) -> list[Row]:
    """Takes all of one id's rows, or any of them in a table that has a file for each."""
    key = rows[0].get("comparison_id") or rows[0]["evaluation_id"]
    for correction in corrections:
        # Without its sums, it is scored again when a job asks for it.
        with contextlib.suppress(StoreError):
            changes = correction(store, key, rows)
            rows = [row | change for row, change in zip(rows, changes, strict=True)]
    return rows


def _outdated_passes(store: Store, key: str, rows: list[Row]) -> list[Row]:
    sides = (store.result(rows[0][side]) for side in ("reference_id", "evaluation_id"))
    is_outdated = any(side and side.outdated for side in sides)
    return [_NO_VERDICT if is_outdated and row["verdict"] == "pass" else {} for row in rows]


def _results(store: Store, key: str, rows: list[Row]) -> list[Row]:
    row = rows[0]  # the others list it under other names
    spans = _spans(store, key, row["share_scored"] < 1)
    change = _levels(row, spans) | _answers(row, spans)
    growth = _growth(row, change)
    change |= _wider_perplexity(row, "entropy_ppl", growth) | _wider_accuracy(row, growth)
    return [change] * len(rows)


def _domains(store: Store, key: str, rows: list[Row]) -> list[Row]:
    spans = _spans_by_domain(store, key)
    return [_levels(row, spans[row["domain"]]) for row in rows]


def _tasks(store: Store, key: str, rows: list[Row]) -> list[Row]:
    return [_answers(rows[0], _spans(store, key, store.has_table("samples", key)))]


def _task_domains(store: Store, key: str, rows: list[Row]) -> list[Row]:
    spans = _spans_by_domain(store, key)
    return [_answers(row, spans[row["domain"]]) for row in rows]


def _temperatures(store: Store, key: str, rows: list[Row]) -> list[Row]:
    plain = next(row for row in rows if row["temperature"] == 1)
    growth = _growth(plain, _levels(plain, _spans(store, key, is_sample=False)))
    return [
        _wider_perplexity(row, "ppl", growth) | _wider_perplexity(row, "entropy_ppl", growth)
        for row in rows
    ]


def _comparisons(store: Store, key: str, rows: list[Row]) -> list[Row]:
    spans = _compared_spans(store, key)
    overall = paired_measures(spans)
    measured: dict[str | None, Row] = {None: overall}
    if any(check["domain"] for row in rows for check in row["checks"] or ()):
        measured |= {domain["domain"] or NO_DOMAIN: domain for domain in by_domain(spans)}
    return [_paired(row, overall) | _verdict(row, measured) for row in rows]


def _comparison_domains(store: Store, key: str, rows: list[Row]) -> list[Row]:
    domains = {domain["domain"]: domain for domain in by_domain(_compared_spans(store, key))}
    return [
        _paired(row, domains[row["domain"]]) | {"is_flagged": domains[row["domain"]]["is_flagged"]}
        for row in rows
    ]


def _comparison_positions(store: Store, key: str, rows: list[Row]) -> list[Row]:
    """No sums are kept by position, so an interval that contradicts the ratio's becomes unknown."""

    def agrees(row: Row) -> bool:
        ends = [(row[f"ppl_ratio_{end}"], row[f"ppl_delta_{end}"]) for end in ("low", "high")]
        return all(None in pair or (pair[0] > 1) == (pair[1] > 0) for pair in ends)

    return [{} if agrees(row) else _ends("ppl_delta", (None, None, None)) for row in rows]


INTERVALS: dict[str, Correction] = {
    "results": _results,
    "domains": _domains,
    "tasks": _tasks,
    "task_domains": _task_domains,
    "temperatures": _temperatures,
    "comparisons": _comparisons,
    "comparison_domains": _comparison_domains,
    "comparison_positions": _comparison_positions,
}


def _spans(store: Store, key: str, is_sample: bool) -> pl.DataFrame:
    spans = store.read_table("spans", key, ["document", "tokens", "bytes", "nll"])
    if not is_sample:
        return spans
    weights = store.read_table("samples", key, ["document", "weight"])
    return spans.join(weights, "document", maintain_order="left")


def _spans_by_domain(store: Store, key: str) -> dict[object, pl.DataFrame]:
    domains = store.read_table("documents", key, ["document", "domain"])
    spans = _spans(store, key, store.has_table("samples", key))
    spans = spans.join(domains, "document", maintain_order="left")
    return {domain: own for (domain,), own in spans.group_by("domain")}


def _compared_spans(store: Store, key: str) -> pl.DataFrame:
    weights = store.read_table("comparison_documents", key).select("document", "weight")
    spans = store.read_table("comparison_spans", key).rename({"kld_sum": "kld"})
    spans = spans.join(weights, "document", maintain_order="left")
    return spans.with_columns(reference_bytes="bytes")


def _levels(row: Row, spans: pl.DataFrame) -> Row:
    if row.get("share_scored", 1) < 1:
        return _sampled_levels(row, spans)
    _, sums = cluster_sums(spans)
    nll = sums("nll")
    change = _ends("ppl", [exp(end) for end in ratio_of_sums(nll, sums("tokens")).ends])
    if row["bpb"] is not None:
        change |= _ends("bpb", ratio_of_sums(nll / _BITS, sums("bytes")).ends)
    return change


def _sampled_levels(row: Row, spans: pl.DataFrame) -> Row:
    """Adds the error from sampling, which stays, to the error from the corpus's source."""
    if row["ppl_corpus_high"] is None or row["ppl"] == 1:
        return {}
    documents = _by_document(spans)
    tokens = row["tokens"] / row["share_scored"]
    nll = math.log(row["ppl"]) * tokens
    sampling = math.log(row["ppl_corpus_high"] / row["ppl"]) * tokens

    def ends(value: float, shares: pl.Series) -> tuple[float, float, float]:
        drawn = documents["nll"].to_numpy(), shares.to_numpy(), documents["weight"].to_numpy()
        margin = math.hypot(sampling, source_spread(*drawn, nll).margin) / nll
        return value, value * max(1 - margin, 0), value * (1 + margin)

    change = _ends("ppl", [exp(end) for end in ends(nll / tokens, documents["tokens"] / tokens)])
    if row["bpb"]:
        change |= _ends("bpb", ends(row["bpb"], documents["bytes"] * (row["bpb"] * _BITS / nll)))
    return change


def _answers(row: Row, spans: pl.DataFrame) -> Row:
    if row["answer_bpb"] is None:
        return {}
    questions = _by_document(spans)
    nll, size = (questions[name].to_numpy() for name in ("nll", "bytes"))
    weights = questions["weight"].to_numpy() if "weight" in questions else np.ones(len(nll))
    return _ends("answer_bpb", ratio_of_sums(nll * weights / _BITS, size * weights).ends)


def _by_document(spans: pl.DataFrame) -> pl.DataFrame:
    sums = pl.sum("nll", "tokens", "bytes")
    return spans.group_by("document", maintain_order=True).agg(sums, pl.first("^weight$"))


def _growth(row: Row, change: Row) -> float:
    """Returns how much wider the loss's interval became, as do all others over the same tokens."""
    if not row["ppl_high"] or not change.get("ppl_high") or row["ppl_high"] <= row["ppl"]:
        return 1
    return math.log(change["ppl_high"] / row["ppl"]) / math.log(row["ppl_high"] / row["ppl"])


def _wider_perplexity(row: Row, name: str, growth: float) -> Row:
    if row[f"{name}_high"] is None:
        return {}
    nll = math.log(row[name])
    margin = growth * (math.log(row[f"{name}_high"]) - nll)
    return _ends(name, (None, exp(max(nll - margin, 0)), exp(nll + margin)))


def _wider_accuracy(row: Row, growth: float) -> Row:
    value, low, high = (row[f"top1_accuracy{end}"] for end in ("", "_low", "_high"))
    if high is None:
        return {}
    margin = growth * max(value - low, high - value)  # one end may have been cut off
    return _ends("top1_accuracy", (None, max(value - margin, 0), min(value + margin, 1)))


def _paired(row: Row, measured: Row) -> Row:
    names = [name for name in _PAIRED if row[name] is not None]
    ends = [f"{name}_{end}" for name in names for end in ("low", "high")]
    return {name: measured[name] for name in [*ends, "p_value"]}


def _verdict(row: Row, measured: dict[str | None, Row]) -> Row:
    """Withdraws a verdict that may no longer hold. The gate gives a new one when it runs again."""
    checks = []
    for check in row["checks"] or ():
        name = check["measure"]
        if name in _PAIRED:
            low, high = (measured[check["domain"]][f"{name}_{end}"] for end in ("low", "high"))
            is_open = (low or 0) < check["limit"] < (math.inf if high is None else high)
            verdict = "inconclusive" if is_open else check["verdict"]
            checks.append(check | {"low": low, "high": high, "verdict": verdict})
        else:
            checks.append(check)
    verdicts = {check["verdict"] for check in checks}
    is_sure_pass = verdicts == {"pass"} and row["share_scored"] == 1  # A sample missed rare damage.
    if {"pass": is_sure_pass, "fail": "fail" in verdicts}.get(row["verdict"], True):
        return {"checks": checks} if checks else {}
    return _NO_VERDICT


def _ends(name: str, estimate: Sequence[float | None]) -> Row:
    """Returns the interval's columns. The stored value stays as it is."""
    return {column: end for column, end in named(name, estimate).items() if column != name}
