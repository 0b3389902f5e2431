"""The views of `results` that everyone would write. Each takes the rows of the index."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ray_eval.stats.ranking import ranks
from ray_eval.store.schemas import LEADERBOARD, RESULTS_VIEW

CUT = ("protocol", "context", "stride", "max_windows")
SLOT = ("model", "corpus", *CUT, "engine", "dtype")
"""A newer result takes the place of an older one with which it shares these."""


WHOLE_ID = pl.coalesce("sample_of", "evaluation_id")


def with_earlier_text(results: pl.DataFrame) -> pl.DataFrame:
    """A corpus's text is that of the result that was last listed under its name."""
    newest = pl.col("text_fingerprint").sort_by("listed_at").last().over("corpus")
    return results.with_columns(is_earlier_text=pl.col("text_fingerprint").ne_missing(newest))


def fullest(results: pl.DataFrame) -> pl.DataFrame:
    """Of a full result and its samples, keeps the one that scored most, in the last's place."""
    same = "model", "corpus", WHOLE_ID
    placed = results.with_row_index("place").with_columns(pl.max("place").over(same))
    ordered = placed.sort(
        "place", pl.col("withdrawn").is_null(), "share_scored", maintain_order=True
    )
    return ordered.unique("place", keep="last", maintain_order=True).drop("place")


def latest(results: pl.DataFrame) -> pl.DataFrame:
    """Returns the last listing in each slot. An outdated result gives way to any current one."""
    is_current = pl.col("outdated").is_null()
    has_current = is_current.any().over("model", "corpus", *CUT)
    return fullest(results.filter(is_current | ~has_current)).unique(
        SLOT, keep="last", maintain_order=True
    )


def history(results: pl.DataFrame) -> pl.DataFrame:
    """A model in no series is a series of its own, of the weights that its name has stood for."""
    rows = results.with_columns(series=pl.coalesce("series", "model")).select(*RESULTS_VIEW)
    return rows.sort("series", "corpus", *CUT, "step", "listed_at")


def leaderboard(results: pl.DataFrame) -> pl.DataFrame:
    """Makes a board for each text and way of cutting it, ranked by bits per byte or by accuracy."""
    # Where tokens are left out, unlike tokenizers leave out different text.
    is_partial = pl.col("tokens_left_out") > pl.col("documents")
    rows = latest(results).with_columns(only=pl.when(is_partial).then("tokenizer_fingerprint"))
    # A context that cuts no question short makes no difference to a task.
    rows = rows.with_columns(
        binding_context=pl.when(pl.col("questions_truncated").ne_missing(0)).then("context")
    )
    cut = ("binding_context" if name == "context" else name for name in CUT)
    alike = ["corpus", *cut, "corpus_fingerprint", "only"]
    worseness = pl.coalesce(-pl.col("acc"), "bpb")
    is_ranked = worseness.is_not_null() & pl.col("withdrawn").is_null()
    rows = rows.sort(*alike, ~is_ranked, worseness, "model", nulls_last=True)
    rows = rows.with_columns(board=pl.struct(alike).rle_id().cast(pl.Int64) + 1)
    boards = rows.select("board", "group_nll", "group_bytes", is_ranked=is_ranked)
    ranked = [rank for board in boards.partition_by("board") for rank in _ranks_of_all(board)]
    return (
        rows.with_columns(rank=pl.Series(ranked, dtype=pl.Int64))
        .with_columns(is_tied=is_ranked & (pl.len().over("board", "rank") > 1))
        .select(*LEADERBOARD)
    )


def _ranks_of_all(board: pl.DataFrame) -> list[int | None]:
    """Those without a rank come last."""
    ranked = board.filter("is_ranked")
    return [*(_ranks(ranked) if len(ranked) else ()), *[None] * (len(board) - len(ranked))]


def _ranks(board: pl.DataFrame) -> Iterator[int]:
    widths = board["group_nll"].list.len()
    if widths.null_count():
        return iter(range(1, len(board) + 1))
    # One tokenizer may leave a last span without a token of its own, and so a group empty.
    width = int(widths.max())  # type: ignore[arg-type]
    padded = pl.all().list.gather(list(range(width)), null_on_oob=True).explode().fill_null(0)
    nll, sizes = board.select("group_nll", "group_bytes").select(padded).to_numpy().T
    return iter(ranks(*(np.reshape(sums, (len(board), width)) for sums in (nll, sizes))))
