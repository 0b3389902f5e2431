"""Reads the known tasks as they are published, and words them as lm-evaluation-harness does."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.fields import Record
from ray_eval.corpus.questions import (
    Question,
    as_choices,
    usual_answer,
    usual_choices,
    without_padding,
)
from ray_eval.corpus.templates import fill, has_field, value_of
from ray_eval.spec.job import Answers, Corpus, TaskName


class KnownTask(NamedTuple):
    read: Callable[[Record], Question]
    field: str
    """The field by which its own layout is told from the usual fields."""
    answers: Answers = "from-0"
    examples_split: str = "train"


def known_layout(record: Record, corpus: Corpus) -> KnownTask | None:
    """Returns the corpus's known task, unless the record has its question in the usual fields."""
    if not isinstance(corpus.task, str):
        return None
    task = KNOWN_TASKS[corpus.task]
    # lm-evaluation-harness adds a `query` to HellaSwag's own fields.
    has_own_field = fields.get(record, task.field, None) is not None
    names = record.keys() - {"query"} if has_own_field else record.keys()
    return None if fields.hold_question(names) else task


def _arc(record: Record) -> Question:
    answer = value_of(record, "answerKey")
    if has_field(record, "choices.text"):
        stem = fill("{question}", record)
        choices = as_choices(value_of(record, "choices.text"))
        labels = value_of(record, "choices.label")
    elif has_field(record, "question.stem"):  # its authors' JSON Lines
        stem = fill("{question.stem}", record)
        choices = as_choices(value_of(record, "question.choices.text"))
        labels = value_of(record, "question.choices.label")
    else:  # their CSV files
        labels = "12345" if str(answer).isdigit() else "ABCDE"
        stem, choices = _cut_at_labels(fill("{question}", record), labels)
    # Some questions number their choices from 1, and the rest letter them.
    labels = [str(label) for label in labels or ()]
    if str(answer) in labels:
        answer = labels.index(str(answer))
    return Question([f"Question: {stem}\nAnswer:"], choices, answer)


def _cut_at_labels(text: str, labels: str) -> tuple[str, list[str]]:
    """Divides "Why? (A) this (B) that" into the question and its choices."""
    stem, found, rest = text.rpartition(f" ({labels[0]}) ")
    if not found:
        raise InputError(f"it has no 'choices', and its question has no ({labels[0]}). Fix it.")
    choices = [rest]
    for label in labels[1:]:
        parts = choices.pop().split(f" ({label}) ", 1)
        choices += parts
        if len(parts) == 1:
            break
    return stem, as_choices(choices)


def _hellaswag(record: Record) -> Question:
    def clean(text: str) -> str:
        text = text.strip().replace(" [title]", ". ")
        return re.sub(r"\[.*?\]", "", text).replace("  ", " ")

    second_part = str(value_of(record, "ctx_b") or "")  # It is often empty, and then null in CSV.
    context = fill("{activity_label}: {ctx_a} ", record) + second_part.capitalize()
    endings = [clean(ending) for ending in as_choices(value_of(record, "endings"))]
    return Question([clean(context)], endings, usual_answer(record))


def _lambada(record: Record) -> Question:
    context, _, last_word = fill("{text}", record).rpartition(" ")
    return Question([context], [last_word])


def _mmlu(record: Record) -> Question:
    question = fill("{question}", record).strip()
    options = without_padding(as_choices(usual_choices(record)))
    if len(options) > len(ascii_uppercase):
        raise InputError(f"it has {len(options)} choices, and there are 26 letters. Fix it.")
    letters = list(ascii_uppercase[: len(options)])
    lines = [f"{letter}. {text}" for letter, text in zip(letters, options, strict=True)]
    subject = fill("{subject}", record).replace("_", " ")
    intro = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    context = "\n".join([question, *lines, "Answer:"])
    return Question([context], letters, usual_answer(record), intro)


def _piqa(record: Record) -> Question:
    choices = [fill("{sol1}", record), fill("{sol2}", record)]
    return Question([fill("Question: {goal}\nAnswer:", record)], choices, usual_answer(record))


def _winogrande(record: Record) -> Question:
    before, gap, after = fill("{sentence}", record).partition("_")
    if not gap:
        raise InputError("its sentence has no _ for the options to fill. Fix it.")
    contexts = [before + fill("{option1}", record), before + fill("{option2}", record)]
    return Question(contexts, [after.strip()], fields.get(record, "answer"))


KNOWN_TASKS: dict[TaskName, KnownTask] = {
    "arc-challenge": KnownTask(_arc, "question"),
    "arc-easy": KnownTask(_arc, "question"),
    "hellaswag": KnownTask(_hellaswag, "ctx_a"),
    "lambada": KnownTask(_lambada, "text", examples_split="test"),
    "mmlu": KnownTask(_mmlu, "question", examples_split="dev"),
    "piqa": KnownTask(_piqa, "goal"),
    "winogrande": KnownTask(_winogrande, "sentence", answers="from-1"),
}
