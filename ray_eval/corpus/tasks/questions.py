"""A question as its record gives it, and which of its choices an answer names."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.spec.job import Answers

Readings = dict[Answers, int]
"""The choice that an answer names, by each way of reading it that fits."""

_WORDS: dict[Answers, str] = {
    "from-0": "numbers from 0",
    "from-1": "numbers from 1",
    "letters": "letters",
    "text": "the choices' text",
}


class Question(NamedTuple):
    """One context with several endings, several contexts with one, or one of each."""

    contexts: Sequence[str]
    endings: Sequence[str]
    answer: object = None
    intro: str = ""
    """What goes before the examples."""

    @property
    def options(self) -> Sequence[str]:
        return self.contexts if len(self.contexts) > 1 else self.endings

    def pair(self, choice: int) -> tuple[str, str]:
        return self.contexts[choice % len(self.contexts)], self.endings[choice % len(self.endings)]


class Posed(NamedTuple):
    """As the model gets it."""

    pairs: list[tuple[str, str]]
    """For each choice, the whole prompt and the ending."""
    options: Sequence[str]
    answer: int
    place: object


def is_number(answer: object) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}(\.0)?", str(answer).strip()))


def readings_of(question: Question) -> Readings:
    answer, options = question.answer, [option.strip() for option in question.options]
    given, found = str(answer).strip(), Readings()
    if is_number(answer):
        found |= {"from-0": (number := int(float(given))), "from-1": number - 1}
    elif letter := re.fullmatch(r"\(?([A-Za-z])[).]?", given):
        found["letters"] = ord(letter[1].upper()) - ord("A")
    if given not in options:  # as when a spreadsheet has written TRUE
        given, options = given.casefold(), [option.casefold() for option in options]
    if given in options:
        found["text"] = options.index(given)
    return {way: choice for way, choice in found.items() if 0 <= choice < len(options)}


def right_choice(question: Question, way: Answers | None) -> int:
    """A letter or a text that can mean only one choice is read so, whatever the way."""
    if len(question.options) == 1:
        return 0
    readings, answer = readings_of(question), question.answer
    if way in readings:
        return readings[way]
    if is_number(answer) and way:
        raise InputError(
            f"the answer {answer!r} is out of range: there are {len(question.options)} choices, "
            f"and answers are read as {_WORDS[way]}. Fix the record, or set --answers."
        )
    if len(meant := set(readings.values())) == 1:
        return meant.pop()
    if meant:
        raise InputError(f"the answer {answer!r} is a letter and another choice. Set --answers.")
    raise InputError(
        f"the answer {answer!r} is none of the {len(question.options)} choices. Give a choice's "
        "number, its letter or its text."
    )


def way_of_answers(questions: Sequence[Question]) -> Answers | None:
    """The one that fits the most records. Where two fit all and disagree, it asks."""
    telling = [one for one in questions if is_number(one.answer)] or questions
    # One that no way fits is refused later, and says nothing of the others.
    readings = [found for one in telling if len(one.options) > 1 and (found := readings_of(one))]
    fits = Counter(way for one in readings for way in one)
    whole = [way for way in _WORDS if readings and fits[way] == len(readings)]
    if any(len({one[way] for way in whole}) > 1 for one in readings):
        raise InputError(
            f"its answers could be {' or '.join(_WORDS[way] for way in whole)}. Say which with "
            f"{' or '.join(f'--answers {way}' for way in whole)}, or the corpus's key 'answers'."
        )
    return max(_WORDS, key=fits.__getitem__) if telling else None
