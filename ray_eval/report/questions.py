"""Shows the questions that two models answer differently."""

from collections.abc import Iterator, Sequence

import polars as pl

from ray_eval.analysis.pairing import FlippedQuestion, flipped_questions
from ray_eval.report import cells
from ray_eval.report.blocks import (
    Block,
    Remark,
    Table,
    table,
)
from ray_eval.report.formats import (
    count,
    percent,
)
from ray_eval.store.records import Comparison

_FLIPS_EACH_WAY = 5
_LONGEST_CHOICE = 60


def flips_report(comparison: Comparison, flipped: Sequence[FlippedQuestion]) -> Iterator[Block]:
    answers = comparison.answers
    yield Remark(
        f"Accuracy goes from {percent(answers.reference_acc)} to {percent(answers.acc)}: "
        f"{count(answers.flips.flipped_to_right)} answers became right, and "
        f"{count(answers.flips.flipped_to_wrong)} wrong."
    )
    lost = [question for question in flipped if not question.is_right]
    gained = [question for question in flipped if question.is_right]
    rows = [
        [one.document_id, "wrong", _choice(one.answer), _choice(one.picked)]
        for one in lost[:_FLIPS_EACH_WAY]
    ]
    rows += [
        [one.document_id, "right", _choice(one.answer), _choice(one.reference_picked)]
        for one in gained[:_FLIPS_EACH_WAY]
    ]
    if rows:
        headers = "question", "now", "the answer", "the wrong choice"
        yield table(headers, rows, names=4, folding=(0, 2, 3))


def _choice(text: str | None) -> str:
    if not text:
        return "–"
    return text if len(text) <= _LONGEST_CHOICE else f"…{text[-_LONGEST_CHOICE:]}"


def lost_answers_table(questions: pl.DataFrame) -> Table:
    lost = [question for question in flipped_questions(questions) if not question.is_right]
    rows = [
        [cells.name(one.document_id), cells.name(one.answer or "–"), cells.name(one.picked or "–")]
        for one in lost[:_FLIPS_EACH_WAY]
    ]
    title = "Questions that it now gets wrong"
    return table(["question", "the answer", "picked now"], rows, names=3, title=title)
