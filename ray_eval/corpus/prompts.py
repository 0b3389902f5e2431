"""Renders a question's prompt. The known tasks are worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.fields import Record
from ray_eval.corpus.questions import Question, fill, read_question, right_choice
from ray_eval.spec.job import Answers, Corpus, TaskName, Template


class RenderedQuestion(NamedTuple):
    """A question as the model gets it."""

    pairs: list[tuple[str, str]]
    """For each choice, the whole prompt and the ending."""
    options: Sequence[str]
    answer: int
    place: object


class Example(NamedTuple):
    """A question with its answer, to put before other questions."""

    contexts: tuple[str, ...]
    """Its question, by which it is kept out of its own prompt."""
    text: str


class TaskCorpus(Corpus):
    """A task whose examples have been drawn."""

    examples: Any
    """For each intro, a list of the examples and then one spare."""


def render_question(record: Record, place: object, corpus: Corpus) -> RenderedQuestion:
    question = question_in(record, corpus)
    prefix = question.intro + "".join(_examples_for(question, corpus))
    pairs = []
    for choice in range(len(question.options)):
        context, ending = question.pair(choice)
        pairs.append((prefix + context, ending))
    return RenderedQuestion(pairs, question.options, right_choice(question, corpus.answers), place)


def render_example(question: Question, corpus: Corpus) -> Example:
    context, ending = question.pair(right_choice(question, corpus.answers))
    gap = "  " if corpus.task == "lambada" else " "  # lm-evaluation-harness writes it so.
    return Example(tuple(question.contexts), f"{context}{gap}{ending}\n\n")


def question_in(record: Record, corpus: Corpus) -> Question:
    """Reads a record's question by the corpus's task, and refuses an empty choice."""
    assert corpus.task is not None
    if isinstance(corpus.task, Template):
        question = read_question(record, corpus.task)
    elif fields.hold_question(record):
        question = read_question(record, Template())
    else:
        question = KNOWN_TASKS[corpus.task].read(record)
    for texts in question.options, question.endings:
        for number, text in enumerate(texts, start=1):
            if not text.strip():
                which = f"choice {number} of {len(texts)}" if len(texts) > 1 else "ending"
                raise InputError(f"its {which} is empty. Fix the record, or use --skip-broken.")
    return question


def _examples_for(question: Question, corpus: Corpus) -> list[str]:
    if not isinstance(corpus, TaskCorpus):
        return []
    drawn = corpus.examples.get(question.intro, ())
    others = [example.text for example in drawn if example.contexts != tuple(question.contexts)]
    if len(others) < corpus.shots:
        raise InputError(
            f"there are {len(others)} examples for it beside itself, and the job asks for "
            f"{corpus.shots}. Lower --shots, or give more with --shots-from."
        )
    return others[: corpus.shots]


_ARC = Template(
    context="Question: {question}\nAnswer:", choices="{choices.text}", answer="{answerKey}"
)
_HELLASWAG = Template(context="{activity_label}: {ctx_a} ", choices="{endings}")
_MMLU = Template(context="{question}")
_PIQA = Template(context="Question: {goal}\nAnswer:", choices=("{sol1}", "{sol2}"))


def _arc(record: Record) -> Question:
    question = read_question(record, _ARC)
    # Some questions number their choices from 1, and the rest letter them.
    labels = fields.get(record, "choices.label") or []
    if question.answer in labels:
        return question._replace(answer=labels.index(question.answer))
    return question


def _hellaswag(record: Record) -> Question:
    def clean(text: str) -> str:
        text = text.strip().replace(" [title]", ". ")
        return re.sub(r"\[.*?\]", "", text).replace("  ", " ")

    question = read_question(record, _HELLASWAG)
    context = question.contexts[0] + fill("{ctx_b}", record).capitalize()
    endings = [clean(ending) for ending in question.endings]
    return Question([clean(context)], endings, question.answer)


def _lambada(record: Record) -> Question:
    context, _, last_word = fill("{text}", record).rpartition(" ")
    return Question([context], [last_word])


def _mmlu(record: Record) -> Question:
    question = read_question(record, _MMLU)
    subject = fill("{subject}", record).replace("_", " ")
    letters = list(ascii_uppercase[: len(question.endings)])
    lines = [f"{letter}. {text}" for letter, text in zip(letters, question.endings, strict=False)]
    context = "\n".join([question.contexts[0].strip(), *lines, "Answer:"])
    intro = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return Question([context], letters, question.answer, intro)


def _piqa(record: Record) -> Question:
    return read_question(record, _PIQA)


def _winogrande(record: Record) -> Question:
    before, gap, after = fill("{sentence}", record).partition("_")
    if not gap:
        raise InputError("its sentence has no _ for the options to fill. Fix it.")
    contexts = [before + fill("{option1}", record), before + fill("{option2}", record)]
    return Question(contexts, [after.strip()], fields.get(record, "answer"))


class KnownTask(NamedTuple):
    read: Callable[[Record], Question]
    answers: Answers = "from-0"
    examples_split: str = "train"


KNOWN_TASKS: dict[TaskName, KnownTask] = {
    "arc-challenge": KnownTask(_arc),
    "arc-easy": KnownTask(_arc),
    "hellaswag": KnownTask(_hellaswag),
    "lambada": KnownTask(_lambada, examples_split="test"),
    "mmlu": KnownTask(_mmlu, examples_split="dev"),
    "piqa": KnownTask(_piqa),
    "winogrande": KnownTask(_winogrande, answers="from-1"),
}
