"""Recomputes stored results without the documents that `overlap` flagged. Nothing is scored."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from ray_eval.stats.intervals import cluster_sums, exp, ratio_of_sums
from ray_eval.store.columns import Interval, Record
from ray_eval.store.records import UNKNOWN, Result
from ray_eval.store.store import Store


@dataclass(frozen=True, kw_only=True)
class HeldOut(Record):
    """Holds a result beside its measures on the documents that were not flagged."""

    result: Result
    clean_documents: int | None = None
    clean_tokens: int | None = None
    clean_ppl: Interval = UNKNOWN
    clean_bpb: Interval = UNKNOWN


def without_overlaps(store: Store, results: Iterable[Result]) -> list[HeldOut]:
    """Recomputes each result whose text has been checked."""
    checks = store.keys("overlaps")

    @functools.cache
    def flagged_in(text: str) -> list[int] | None:
        tables = [store.read_table("overlaps", key) for key in checks if key.startswith(text)]
        return pl.concat(tables).filter("is_flagged")["document"].to_list() if tables else None

    held_out = []
    for result in results:
        flagged = flagged_in(result.text_fingerprint)
        if flagged is not None:
            held_out.append(_recompute(result, flagged, store))
    return held_out


def _recompute(result: Result, flagged: list[int], store: Store) -> HeldOut:
    if result.join not in ("none", "eos"):  # the corpus was scored as one document
        return HeldOut(result=result)
    spans = store.read_table("spans", result.evaluation_id)
    spans = spans.filter(~pl.col("document").is_in(flagged))
    if spans.is_empty():
        return HeldOut(result=result, clean_documents=0)
    if result.is_sample:
        weights = store.read_table("samples", result.evaluation_id, ["document", "weight"])
        spans = spans.join(weights, "document", maintain_order="left")
    _, sums = cluster_sums(spans)
    nll = ratio_of_sums(sums("nll"), sums("tokens"))
    bpb = ratio_of_sums(sums("nll") / math.log(2), sums("bytes"))
    return HeldOut(
        result=result,
        clean_documents=spans["document"].n_unique(),
        clean_tokens=int(spans["tokens"].sum()),
        clean_ppl=Interval(*map(exp, nll.ends)),
        clean_bpb=UNKNOWN if result.is_withheld else Interval(*bpb.ends),
    )
