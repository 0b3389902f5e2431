"""The views of `results` that everyone would write. Each takes the rows of the index."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from ray_eval.stats.ranking import ranks
from ray_eval.store.identity import (
    SAME_TEXT,
    SCORER,
    STRIDE_COLUMNS,
    default_strides,
    with_identity,
)
from ray_eval.store.schemas import LEADERBOARD, RESULTS_VIEW

CUT = ("protocol", "context", "stride", "max_windows")
WHOLE_ID = pl.coalesce("sample_of", "evaluation_id")


def with_earlier_text(results: pl.DataFrame) -> pl.DataFrame:
    """A source's text is that of the result that was last listed from it."""
    text = pl.col("text_fingerprint")
    is_newest = text.eq_missing(text.sort_by("listed_at").last().over("corpus", "source"))
    rows = with_identity(results).with_columns(is_newest=is_newest)
    is_current = rows.select(pl.col("is_newest").any().over("corpus", text)).to_series()
    return results.with_columns(is_earlier_text=~is_current)


def fullest(results: pl.DataFrame) -> pl.DataFrame:
    """Of a full result and its samples, keeps the one that scored most, in the last's place."""
    same = "model", "corpus", WHOLE_ID
    placed = results.with_row_index("place").with_columns(pl.max("place").over(same))
    ordered = placed.sort(
        "place", pl.col("withdrawn").is_null(), "share_scored", maintain_order=True
    )
    return ordered.unique("place", keep="last", maintain_order=True).drop("place")


def latest(results: pl.DataFrame) -> pl.DataFrame:
    """Leaves out those that a newer one replaces. An outdated one gives way to any current one."""
    is_current = pl.col("outdated").is_null()
    has_current = (is_current.any().over("model", *text, *CUT) for text in SAME_TEXT)
    rows = fullest(with_identity(results).filter(is_current | ~pl.any_horizontal(has_current)))
    is_last = (pl.struct("model", *text, *CUT, *SCORER).is_last_distinct() for text in SAME_TEXT)
    return rows.filter(*is_last).select(results.columns)


def history(results: pl.DataFrame) -> pl.DataFrame:
    """A model in no series is a series of its own, of the weights that its name has stood for."""
    rows = with_identity(results).with_columns(series=pl.coalesce("series", "model"))
    rows = rows.sort("series", "corpus", "source", "selection", *CUT, "step", "listed_at")
    return rows.select(*RESULTS_VIEW)


def leaderboard(results: pl.DataFrame) -> pl.DataFrame:
    """Makes a board for each text and way of cutting it, ranked by bits per byte or by accuracy."""
    rows = _on_boards(latest(results))
    worseness = pl.coalesce(-pl.col("acc"), "bpb")
    is_ranked = worseness.is_not_null() & pl.col("withdrawn").is_null()
    rows = rows.sort("board", ~is_ranked, worseness, "model", nulls_last=True)
    boards = rows.select("board", "group_nll", "group_bytes", is_ranked=is_ranked)
    ranked = [rank for board in boards.partition_by("board") for rank in _ranks_of_all(board)]
    return (
        rows.with_columns(rank=pl.Series(ranked, dtype=pl.Int64))
        .with_columns(is_tied=is_ranked & (pl.len().over("board", "rank") > 1))
        .select(*LEADERBOARD)
    )


def _on_boards(results: pl.DataFrame) -> pl.DataFrame:
    """Returns each result once for each board that it is on, with that board's number."""
    # Where tokens are left out, unlike tokenizers leave out different text.
    is_partial = pl.col("tokens_left_out") > pl.col("documents")
    text = ["corpus", "protocol", "max_windows", "corpus_fingerprint", "only"]
    rows = results.with_columns(
        only=pl.when(is_partial).then("tokenizer_fingerprint"),
        # A context that cuts no question short makes no difference to a task.
        binding_context=pl.when(pl.col("questions_truncated").ne_missing(0)).then("context"),
    )
    rows = rows.sort(*text, "binding_context", "stride", nulls_last=True).with_row_index("row")
    settings = rows.select(list({"row", "binding_context", *STRIDE_COLUMNS, *text}))
    boards = [board for own in settings.partition_by(text) for board in _boards_of_text(own)]
    places = [(row, number) for number, board in enumerate(boards, 1) for row in board]
    numbers = pl.DataFrame(places, {"row": pl.UInt32, "board": pl.Int64}, orient="row")
    return rows.join(numbers, "row", maintain_order="left")


def _boards_of_text(rows: pl.DataFrame) -> list[frozenset[int]]:
    """Groups the rows that have the same windows, and those that were asked for no context.

    A group that is only a part of another is no board.
    """
    groups: dict[object, set[int]] = defaultdict(set)
    for row, context, stride in rows.select("row", "binding_context", "stride").rows():
        groups[context, stride].add(row)
    for row, *settings in rows.select("row", *STRIDE_COLUMNS).rows():
        for stride in default_strides(*settings):
            groups["default", stride].add(row)
    distinct = list(dict.fromkeys(map(frozenset, groups.values())))
    return [group for group in distinct if not any(group < other for other in distinct)]


def _ranks_of_all(board: pl.DataFrame) -> list[int | None]:
    """Those without a rank come last."""
    ranked = board.filter("is_ranked")
    return [*(_ranks(ranked) if len(ranked) else ()), *[None] * (len(board) - len(ranked))]


def _ranks(board: pl.DataFrame) -> Iterator[int]:
    widths = board["group_nll"].list.len()
    if widths.null_count():
        return iter(range(1, len(board) + 1))
    # One tokenizer may leave a last span without a token of its own, and so a group empty.
    width = max(widths)
    padded = pl.all().list.gather(list(range(width)), null_on_oob=True).explode().fill_null(0)
    nll, sizes = board.select("group_nll", "group_bytes").select(padded).to_numpy().T
    return iter(ranks(*(np.reshape(sums, (len(board), width)) for sums in (nll, sizes))))
