"""Reads a task's result question by question."""

import polars as pl

from ray_eval.stats.answers import questions_of, with_own_accuracy
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store


def stored_questions(store: Store, evaluation_id: str) -> pl.DataFrame:
    questions = questions_of(store.read_table("choices", evaluation_id))
    return with_own_accuracy(questions, stored_values(store, evaluation_id))


def stored_values(store: Store, evaluation_id: str) -> pl.DataFrame:
    """Returns its rows of `question_metrics`. Only a task of lm-eval has any."""
    if not store.has_table("question_metrics", evaluation_id):
        return pl.DataFrame(schema=SCHEMAS["question_metrics"])
    return store.read_table("question_metrics", evaluation_id)
