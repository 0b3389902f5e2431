"""The view `document_scores`: each record of a corpus, with its score or the reason for none."""

import math
from collections.abc import Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from ray_eval.store.scanning import scan
from ray_eval.store.schemas import DOCUMENT_SCORES, EARLIER
from ray_eval.store.store import Store

_OF_RESULT = {"model", "corpus", "evaluation_id", "protocol", "context", "outdated", *EARLIER}
_SUMS = ("tokens", "bytes", "nll", "tokens_left_out")


def document_scores(store: Store, results: pl.DataFrame) -> pl.LazyFrame:
    """Reads one result at a time, and only those that a filter on their names can match."""
    results = _with_changed_files(results, store)

    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = results
        if rows is None and predicate is not None and _is_on_results(predicate):
            wanted = results.filter(predicate)
        for result in wanted.iter_rows(named=True):
            frame = _scores_of(result, store)
            if rows is not None:
                frame = frame.head(rows)
                rows -= len(frame)
            frame = frame if predicate is None else frame.filter(predicate)
            yield frame if columns is None else frame.select(columns)
            if rows == 0:
                return

    return register_io_source(frames, schema=DOCUMENT_SCORES)


def with_measures(documents: pl.DataFrame, has_bpb: bool) -> pl.DataFrame:
    """Adds `ppl` and `bpb`. A result has no `bpb` if its tokenizer lost too much of the text."""
    nll, tokens, size = pl.col("nll"), pl.col("tokens"), pl.col("bytes")
    return documents.with_columns(
        nll=pl.when(tokens > 0).then(nll),
        ppl=pl.when(tokens > 0).then((nll / tokens).exp()),
        bpb=pl.when(size > 0, pl.lit(has_bpb)).then(nll / size / math.log(2)),
    )


def _with_changed_files(results: pl.DataFrame, store: Store) -> pl.DataFrame:
    """Also marks as on earlier text those whose files moved, and then changed at the new place."""
    last_seen = pl.col("checksum").sort_by("found_at").last().over("file")
    changed = scan(store, "corpus_files").filter(pl.col("checksum") != last_seen)
    corpora = changed.select("corpus_fingerprint", "corpus", has_changed=True).unique().collect()
    marked = results.join(corpora, ["corpus_fingerprint", "corpus"], "left", maintain_order="left")
    return marked.with_columns(pl.col("is_earlier_text") | pl.col("has_changed").is_not_null())


def _is_on_results(predicate: pl.Expr) -> bool:
    return set(predicate.meta.root_names()) <= _OF_RESULT


def _scores_of(result: dict[str, Any], store: Store) -> pl.DataFrame:
    documents = store.read_table("documents", result["evaluation_id"])
    if result["records_id"]:
        rows = _records_of(result, store).join(
            documents.select("document", *_SUMS), "document", "left", maintain_order="left"
        )
        why = "unselected" if result["share_scored"] < 1 else "left out"
        unscored = (
            pl.when(pl.col("nll").is_null()).then(pl.lit(why)).when(tokens=0).then(pl.lit("empty"))
        )
        rows = rows.with_columns(skipped=pl.coalesce("skipped", unscored))
    else:
        rows = documents.with_columns(file=None, row=None, skipped=None)
    rows = with_measures(rows, has_bpb=result["bpb"] is not None)
    named = rows.with_columns(pl.lit(result[name]).alias(name) for name in _OF_RESULT)
    return named.select(pl.col(name).cast(kind) for name, kind in DOCUMENT_SCORES.items())


def _records_of(result: dict[str, Any], store: Store) -> pl.DataFrame:
    files = scan(store, "corpus_files", result["corpus_fingerprint"]).filter(
        corpus=result["corpus"]
    )
    records = scan(store, "records", result["records_id"])
    return records.join(files, "file_number", "left", maintain_order="left").collect()
