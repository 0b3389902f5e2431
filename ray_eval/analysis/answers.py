"""Two stored results on one task, question by question."""

import polars as pl

from ray_eval.stats.answers import questions_of, side_by_side
from ray_eval.store.store import Row, Store


def paired_questions(
    reference: str, other: str, documents: pl.DataFrame, store: Store
) -> pl.DataFrame:
    """Of the evaluations with these ids, on the documents that they are compared on."""
    theirs, ours = (questions_of(store.read_table("choices", key)) for key in (reference, other))
    return side_by_side(theirs, ours, documents)


def questions_in(comparison: Row, store: Store) -> pl.DataFrame:
    """Of a gate's."""
    documents = store.read_table("comparison_documents", comparison["comparison_id"])
    return paired_questions(
        comparison["reference_id"], comparison["evaluation_id"], documents, store
    )


def flipped(both: pl.DataFrame) -> list[Row]:
    """The questions that only one of the two has right, those that moved most first."""
    moved = (pl.col("answer_share") - pl.col("reference_answer_share")).abs()
    rows = both.filter(pl.col("acc") != pl.col("reference_acc"))
    return (
        rows.sort(moved, descending=True, maintain_order=True)
        .select(
            "document_id",
            "domain",
            "answer",
            "reference_picked",
            "picked",
            is_right=pl.col("acc") > 0,
        )
        .to_dicts()
    )
