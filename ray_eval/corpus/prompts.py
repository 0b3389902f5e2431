"""Renders a question's prompt, after its examples."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field

from ray_eval.core.errors import InputError
from ray_eval.corpus.answers import right_choice
from ray_eval.corpus.fields import Record
from ray_eval.corpus.known_tasks import known_layout
from ray_eval.corpus.questions import Question, check_all_is_shown, read_question, with_one_space
from ray_eval.corpus.templates import check_template, meant_to_be_shown
from ray_eval.spec.job import Corpus, Template


class Rubric(NamedTuple):
    """What a question has if its task brings its own metrics."""

    rights: Sequence[int]
    """All of its right choices, which may be none."""
    asks_greedy: bool
    """Whether a metric depends on what greedy decoding would write."""
    definition: str
    """A hash of how its own code gives its metrics, if it does."""


class RenderedQuestion(NamedTuple):
    """A question as the model gets it."""

    pairs: list[tuple[str, str]]
    """For each choice, the whole prompt and the ending. Any after those only serve a metric.

    For a chat template, a prompt is the JSON of its messages.
    """
    options: Sequence[str]
    answer: int
    place: object
    gap: str = " "
    """What joins a prompt and its ending."""
    rubric: Rubric | None = None

    @property
    def rights(self) -> Sequence[int]:
        return self.rubric.rights if self.rubric else [self.answer]


class Example(NamedTuple):
    """A question with its answer, to put before other questions."""

    contexts: tuple[str, ...]
    """Its question, by which it is kept out of its own prompt."""
    text: str

    @property
    def turns(self) -> list[tuple[str, str]]:
        """They are no fields, since those are hashed into the ids of stored results."""
        context = max((one for one in self.contexts if self.text.startswith(f"{one} ")), key=len)
        return [("user", context), ("assistant", self.text[len(context) + 1 : -2])]


class TaskCorpus(Corpus):
    """A task whose examples have been drawn."""

    examples: Any
    """For each intro, a list of the examples and then one spare."""
    has_set_examples: bool = Field(default=False, exclude=True)
    """Whether they are MMLU's, which are part of the task even where they repeat a question."""


def render_question(record: Record, place: object, corpus: Corpus) -> RenderedQuestion:
    question = question_in(record, corpus)
    examples = _examples_for(question, corpus)
    pairs = []
    for choice in range(len(question.options)):
        context, ending = question.pair(choice)
        if corpus.chat_template:
            pairs.append((_as_chat(question.intro, examples, context), ending))
        else:
            pairs.append(("".join([question.intro, *(e.text for e in examples), context]), ending))
    # LAMBADA's space is part of its target in lm-evaluation-harness.
    gap = "" if corpus.chat_template and corpus.task != "lambada" else " "
    answer = right_choice(question, corpus.answers)
    return RenderedQuestion(pairs, question.options, answer, place, gap)


def render_example(question: Question, corpus: Corpus) -> Example:
    context, ending = question.pair(right_choice(question, corpus.answers))
    gap = "  " if corpus.task == "lambada" else " "  # lm-evaluation-harness writes it so.
    return Example(tuple(question.contexts), f"{context}{gap}{ending}\n\n")


def question_in(record: Record, corpus: Corpus) -> Question:
    """Reads a record's question by the corpus's task, and refuses an empty choice."""
    known = known_layout(record, corpus)
    if known:
        question = known.read(record)
        check_all_is_shown(record, question, read=(known.field, "choices"))
    else:
        template = corpus.task if isinstance(corpus.task, Template) else Template()
        check_template(template, record)
        question = with_one_space(read_question(record, template))
        check_all_is_shown(meant_to_be_shown(template, record), question)
    for texts in question.options, question.endings:
        for number, text in enumerate(texts, start=1):
            if not text.strip():
                which = f"choice {number} of {len(texts)}" if len(texts) > 1 else "ending"
                raise InputError(f"its {which} is empty. Fix the record, or use --skip-broken.")
    return question


def _as_chat(intro: str, examples: list[Example], context: str) -> str:
    turns = [("system", intro)] if intro else []
    turns += [*(turn for example in examples for turn in example.turns), ("user", context)]
    return json.dumps([{"role": role, "content": text} for role, text in turns], ensure_ascii=False)


def _examples_for(question: Question, corpus: Corpus) -> list[Example]:
    if not (isinstance(corpus, TaskCorpus) and corpus.shots):
        return []
    drawn = corpus.examples.get(question.intro, [])
    others = [example for example in drawn if example.contexts != tuple(question.contexts)]
    if len(others) < corpus.shots and corpus.has_set_examples:
        others = drawn
    if len(others) < corpus.shots:
        raise InputError(
            f"there are {len(others)} examples for it beside itself, and the job asks for "
            f"{corpus.shots}. Lower --shots, or give more with --shots-from."
        )
    return others[: corpus.shots]
