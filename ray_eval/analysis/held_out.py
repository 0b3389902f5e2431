"""Stored results again, without the documents that `overlap` flagged. Nothing is scored."""

import functools
import math
from collections.abc import Iterable

import polars as pl

from ray_eval.stats.intervals import cluster_sums, exp, named, ratio_of_sums
from ray_eval.stats.withholding import is_withheld, withheld
from ray_eval.store.schemas import WITHOUT_OVERLAPS
from ray_eval.store.store import Row, Store, is_sample


def without_overlaps(store: Store, results: Iterable[Row]) -> pl.DataFrame:
    """A row for each result whose text has been checked."""
    checks = store.keys("overlaps")

    @functools.cache
    def flagged(text: str) -> list[int] | None:
        tables = [store.read_table("overlaps", key) for key in checks if key.startswith(text)]
        return pl.concat(tables).filter("is_flagged")["document"].to_list() if tables else None

    rows = [
        (withheld if is_withheld(result) else dict)(result | _clean(store, result, documents))
        for result in results
        if (documents := flagged(result["text_fingerprint"])) is not None
    ]
    return pl.DataFrame(rows, WITHOUT_OVERLAPS)


def _clean(store: Store, result: Row, flagged: list[int]) -> Row:
    if result["join"] not in ("none", "eos"):  # the corpus was scored as one document
        return {}
    spans = store.read_table("spans", result["evaluation_id"])
    if (spans := spans.filter(~pl.col("document").is_in(flagged))).is_empty():
        return {"clean_documents": 0}
    if is_sample(result):
        weights = store.read_table("samples", result["evaluation_id"], ["document", "weight"])
        spans = spans.join(weights, "document", maintain_order="left")
    nll, tokens, size = map(cluster_sums(spans)[1], ("nll", "tokens", "bytes"))
    return (
        {"clean_documents": spans["document"].n_unique(), "clean_tokens": spans["tokens"].sum()}
        | named("clean_ppl", [exp(end) for end in ratio_of_sums(nll, tokens).ends])
        | named("clean_bpb", ratio_of_sums(nll / math.log(2), size).ends)
    )
