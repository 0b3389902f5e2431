"""A record becomes a question, and the question a prompt with its examples."""

from typing import Any, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.tasks.known import KNOWN
from ray_eval.corpus.tasks.questions import Posed, Question, right_choice
from ray_eval.corpus.tasks.templates import Record, by_template
from ray_eval.spec.job import Corpus, Template


class Example(NamedTuple):
    contexts: tuple[str, ...]
    """Its question, by which it is kept out of its own prompt."""
    text: str


class TaskCorpus(Corpus):
    """A task with its examples drawn."""

    examples: Any
    """By intro, the shots and then a spare."""


def question_in(record: Record, corpus: Corpus) -> Question:
    task = corpus.task
    assert task is not None
    if isinstance(task, Template):
        question = by_template(record, task)
    else:
        is_worded = fields.hold_question(record)
        question = by_template(record, Template()) if is_worded else KNOWN[task][0](record)
    for texts in question.options, question.endings:
        for number in (n for n, text in enumerate(texts, 1) if not text.strip()):
            which = f"choice {number} of {len(texts)}" if len(texts) > 1 else "ending"
            raise InputError(f"its {which} is empty. Fix the record, or use --skip-broken.")
    return question


def as_example(question: Question, corpus: Corpus) -> Example:
    context, ending = question.pair(right_choice(question, corpus.answers))
    gap = "  " if corpus.task == "lambada" else " "  # as lm-evaluation-harness has them
    return Example(tuple(question.contexts), f"{context}{gap}{ending}\n\n")


def posed(record: Record, place: object, corpus: Corpus) -> Posed:
    question = question_in(record, corpus)
    before = question.intro + "".join(_shots_for(question, corpus))
    pairs = map(question.pair, range(len(question.options)))
    whole = [(before + context, ending) for context, ending in pairs]
    return Posed(whole, question.options, right_choice(question, corpus.answers), place)


def _shots_for(question: Question, corpus: Corpus) -> list[str]:
    if not isinstance(corpus, TaskCorpus):
        return []
    drawn = corpus.examples.get(question.intro, ())
    others = [one.text for one in drawn if one.contexts != tuple(question.contexts)]
    if len(others) < corpus.shots:
        raise InputError(
            f"there are {len(others)} examples for it beside itself, and the job asks for "
            f"{corpus.shots}. Lower --shots, or give more with --shots-from."
        )
    return others[: corpus.shots]
