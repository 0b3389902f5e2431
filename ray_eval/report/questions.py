"""Shows the questions that two models answer differently."""

from collections.abc import Iterator, Sequence

import polars as pl

from ray_eval.analysis.pairing import FlippedQuestion, flipped_questions
from ray_eval.core.errors import printable
from ray_eval.report.blocks import Block, Remark, Table, table
from ray_eval.report.formats import count, percent, short
from ray_eval.store.records import Comparison

_FLIPS_EACH_WAY = 5
_LONGEST_CHOICE = 120
_LONGEST_QUESTION = 240


def flips_report(comparison: Comparison, flipped: Sequence[FlippedQuestion]) -> Iterator[Block]:
    answers = comparison.answers
    yield Remark(
        f"Accuracy goes from {percent(answers.reference_acc)} to {percent(answers.acc)}: "
        f"{count(answers.flips.flipped_to_right)} answers became right, and "
        f"{count(answers.flips.flipped_to_wrong)} wrong."
    )
    lost = [question for question in flipped if not question.is_right]
    gained = [question for question in flipped if question.is_right]
    if lost:
        yield _table(lost, "now wrong")
    if gained:
        yield _table(gained, "now right")


def lost_answers_table(questions: pl.DataFrame) -> Table:
    lost = [question for question in flipped_questions(questions) if not question.is_right]
    return _table(lost, "id", "Questions that it now gets wrong")


def _table(flipped: Sequence[FlippedQuestion], header: str, title: str = "") -> Table:
    shown = flipped[:_FLIPS_EACH_WAY]
    has_texts = any(one.question for one in shown)
    rows = []
    for one in shown:
        question = [_end_of(one.question, _LONGEST_QUESTION)] if has_texts else []
        choices = one.answer, one.reference_picked if one.is_right else one.picked
        ends = [_end_of(choice, _LONGEST_CHOICE) for choice in choices]
        rows.append([short(one.document_id), *question, *ends])
    headers = [header, *(["question"] if has_texts else []), "the answer", "the wrong choice"]
    columns = tuple(range(len(headers)))
    return table(headers, rows, names=len(headers), folding=columns, title=title)


def _end_of(text: str | None, longest: int) -> str:
    """A prompt asks at its end, and choices that are contexts differ at theirs."""
    line = printable(" ".join((text or "").split())) or "–"
    return line if len(line) <= longest else f"…{line[-longest:]}"
