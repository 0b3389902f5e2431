"""How rows of earlier formats are read, and which of their results are outdated.

A result is outdated if a later fix could have changed it. It still opens whole, has the reason in
its column `outdated`, and never stands in for a job's result. To add a fix, raise `FORMAT_VERSION`
and list the fix in `FIXES`, or in steps/fixes.py if a row cannot show whether it is concerned.
"""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from ray_eval.spec.job import HUB_SCHEME, SHORT_NAMES
from ray_eval.spec.windows import TASK
from ray_eval.store.columns import Row
from ray_eval.store.schemas import SCHEMAS

FORMAT_VERSION = 7


class Fix(NamedTuple):
    format: int
    """The first format whose results were made with the fix."""
    reason: str
    could_change: pl.Expr
    """Which rows of `results` it concerns. It should spare all that it surely does not."""


def _has_option(name: str) -> pl.Expr:
    return pl.col("corpus_options").str.contains(f'"{name}":', literal=True)


_IS_KNOWN_TASK = pl.col("corpus_options").str.contains('"task": "', literal=True) & (
    pl.col("corpus_source")
    .str.extract(f"^{HUB_SCHEME}([^@]+)")
    .is_in([short["source"] for short in SHORT_NAMES.values()])
    .fill_null(False)
)
_HAS_OTHER_EXAMPLES = _has_option("shots_from") | (
    _has_option("shots") & pl.col("corpus_options").str.contains('"task": "mmlu"', literal=True)
)
TOKEN_IDS = Fix(
    4,
    "masks, separators and headers of token ids were not followed",
    _has_option("tokens_field") | _has_option("token_dtype"),
)
FIXES = [
    Fix(2, "format 1 misread some tokenizers, models and corpora", pl.lit(True)),
    Fix(
        3,
        "chats were scored without their tool calls and ends of turn",
        _has_option("messages_field"),
    ),
    Fix(
        4,
        "some fields of chats and prompts did not reach the model",
        _has_option("messages_field") | _has_option("completion_field"),
    ),
    TOKEN_IDS,
    Fix(
        4,
        "some fields and spaces of questions were misread",
        (pl.col("protocol") == TASK) & (~_IS_KNOWN_TASK | _HAS_OTHER_EXAMPLES),
    ),
]

# Format 1 had no samples.
_IN_FORMAT_1 = {
    "share_scored": pl.lit(1.0),
    "weight": pl.lit(1.0),
    "ppl_corpus_low": pl.col("ppl"),
    "ppl_corpus_high": pl.col("ppl"),
}


def upgraded(table: str, rows: pl.LazyFrame) -> pl.LazyFrame:
    """Fills in what is known of the columns that the rows' files lacked, which come as null."""
    columns = SCHEMAS.get(table, {})
    is_format_1 = pl.col("share_scored").is_null() if "share_scored" in columns else pl.lit(True)
    rows = rows.with_columns(
        pl.when(is_format_1).then(pl.coalesce(name, value)).otherwise(name).alias(name)
        for name, value in _IN_FORMAT_1.items()
        if name in columns
    )
    return _labelled(rows) if table == "results" else rows


def upgraded_file(table: str, stored: pa.Table) -> pl.DataFrame:
    rows = pl.DataFrame(stored)
    columns = SCHEMAS.get(table, {})
    added = {name: pl.lit(None, kind) for name, kind in columns.items() if name not in rows}
    if not added and table != "results":
        return rows
    return upgraded(table, rows.lazy().with_columns(**added)).collect()


def upgraded_row(table: str, stored: pa.Table) -> Row:
    """Returns a file's one row. Most need no upgrade, and are quicker to read without polars."""
    row: Row = stored.to_pylist()[0]
    has_all_fixes = table != "results" or (row.get("format") or 0) >= FIXES[-1].format
    if has_all_fixes and len(row) == len(SCHEMAS[table]):
        return row
    return upgraded_file(table, stored).row(0, named=True)


def why_outdated(fixes: Iterable[Fix]) -> pl.Expr:
    """Returns the reason that a row of `results` has already, or else the first that applies."""
    reasons = [
        pl.when(pl.col("format") < fix.format, fix.could_change).then(pl.lit(fix.reason))
        for fix in fixes
    ]
    return pl.coalesce("outdated", *reasons)


def _labelled(results: pl.LazyFrame) -> pl.LazyFrame:
    # The column came with format 3, and format 2 was the first to count the tokens fed.
    inferred = pl.when(pl.col("tokens_fed").is_null()).then(1).otherwise(2)
    dated = results.with_columns(format=pl.coalesce("format", inferred))
    return dated.with_columns(why_outdated(FIXES))
