"""Reads a question from a record, and works out which of its choices the answer names."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.fields import Record
from ray_eval.spec.job import Answers, Template

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ANSWER_FORMATS: dict[Answers, str] = {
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
    """The text that goes before the examples."""

    @property
    def options(self) -> Sequence[str]:
        """Returns the texts that differ between the choices."""
        return self.contexts if len(self.contexts) > 1 else self.endings

    def pair(self, choice: int) -> tuple[str, str]:
        """Returns a choice's context and ending."""
        if len(self.contexts) > 1:
            return self.contexts[choice], self.endings[0]
        return self.contexts[0], self.endings[choice]


def read_question(record: Record, template: Template) -> Question:
    """Fills in a template. A part that it leaves out comes from the usual field for that part."""
    intro = fill(template.intro, record)
    context = _read_part(record, template, "context")
    if template.choices or (not template.ending and _usual_field(record, "choices") is not None):
        contexts = [_as_text(context)]
        choices = _as_choices(_read_part(record, template, "choices"))
        return Question(contexts, choices, _read_part(record, template, "answer"), intro)

    endings = [_as_text(_read_part(record, template, "ending"))]
    if isinstance(context, list) or (not template.context and fields.get(record, "contexts", None)):
        contexts = _as_choices(context)
        return Question(contexts, endings, _read_part(record, template, "answer"), intro)
    return Question([_as_text(context)], endings, None, intro)


def fill(template: str, record: Record) -> str:
    """Replaces each {field}. What a field holds is never read as a template."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]  # A doubled brace stands for one.
        return _as_text(fields.get(record, match[1]))

    return _PLACEHOLDER.sub(replacement, template)


def right_choice(question: Question, answer_format: Answers | None) -> int:
    """Returns the choice that the answer names.

    A letter or a text that can mean only one choice is accepted under any format.
    """
    count = len(question.options)
    if count == 1:
        return 0
    answer = question.answer
    meanings = _meanings(question)
    if answer_format in meanings:
        return meanings[answer_format]
    if _is_number(answer) and answer_format:
        raise InputError(
            f"the answer {answer!r} is out of range: there are {count} choices, and answers are "
            f"read as {_ANSWER_FORMATS[answer_format]}. Fix the record, or set --answers."
        )
    choices = set(meanings.values())
    if len(choices) == 1:
        return choices.pop()
    if choices:
        raise InputError(f"the answer {answer!r} is a letter and another choice. Set --answers.")
    raise InputError(
        f"the answer {answer!r} is none of the {count} choices. Give a choice's number, its "
        "letter or its text."
    )


def infer_answer_format(questions: Iterable[Question], source: object) -> Answers | None:
    """Returns the format that fits the most answers. Refuses if two fit all, and disagree."""
    # Only the distinct meanings are counted, so memory does not grow with the questions.
    of_numbers: Counter[tuple[tuple[Answers, int], ...]] = Counter()
    of_others: Counter[tuple[tuple[Answers, int], ...]] = Counter()
    for question in questions:
        meanings = _meanings(question) if len(question.options) > 1 else {}
        counter = of_numbers if _is_number(question.answer) else of_others
        counter[tuple(meanings.items())] += 1
    evidence = of_numbers or of_others
    if not evidence:
        return None
    del evidence[()]  # An answer that no format fits is refused later, and says nothing here.

    fits: Counter[Answers] = Counter()
    for pairs, count in evidence.items():
        for answer_format, _ in pairs:
            fits[answer_format] += count
    fitting_all = [name for name in _ANSWER_FORMATS if fits[name] == evidence.total()]
    for pairs in evidence:
        choices = {choice for name, choice in pairs if name in fitting_all}
        if len(choices) > 1:
            formats = " or ".join(_ANSWER_FORMATS[name] for name in fitting_all)
            flags = " or ".join(f"--answers {name}" for name in fitting_all)
            raise InputError(
                f"{source}: its answers could be {formats}. Say which with {flags}, or the "
                "corpus's key 'answers'."
            )
    return max(_ANSWER_FORMATS, key=lambda name: fits[name])


def _meanings(question: Question) -> dict[Answers, int]:
    """Returns the choice that the answer names, under each format that fits it."""
    answer = str(question.answer).strip()
    options = [option.strip() for option in question.options]
    meanings: dict[Answers, int] = {}
    letter = re.fullmatch(r"\(?([A-Za-z])[).]?", answer)
    if letter:
        meanings["letters"] = ord(letter[1].upper()) - ord("A")
    elif _is_number(answer):
        meanings["from-0"] = int(float(answer))
        meanings["from-1"] = int(float(answer)) - 1
    if answer not in options:  # A spreadsheet may have written "true" as TRUE.
        answer = answer.casefold()
        options = [option.casefold() for option in options]
    if answer in options:
        meanings["text"] = options.index(answer)
    return {name: choice for name, choice in meanings.items() if 0 <= choice < len(options)}


def _is_number(answer: object) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}(\.0)?", str(answer).strip()))


def _read_part(record: Record, template: Template, part: str) -> Any:
    pattern = getattr(template, part)
    if pattern is None:
        value = _usual_field(record, part)
        if value is None:
            name = "choices" if part == "ending" else part
            raise InputError(
                f"it has no {name!r}. Fix the record, or say where that is in the corpus's 'task'."
            )
        return value
    if not isinstance(pattern, str):
        return [fill(item, record) for item in pattern]
    lone_field = _PLACEHOLDER.fullmatch(pattern)
    if lone_field and lone_field[1]:
        return fields.get(record, lone_field[1])  # This may be a list or a number.
    return fill(pattern, record)


def _usual_field(record: Record, part: str) -> Any:
    for name in fields.QUESTION_FIELDS[part]:
        value = fields.get(record, name, None)
        if value is not None:
            return value
    return None


def _as_choices(value: object) -> list[str]:
    if isinstance(value, str):  # A CSV file holds a list as JSON.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise InputError(
            f'its choices are {fields.describe_type(value)}. Give a list, as ["yes", "no"].'
        )
    if len(value) < 2:
        raise InputError(
            f"it has {len(value)} choice(s). Give two or more, or in their place an 'ending' that "
            "the model must write."
        )
    return ["" if choice is None else _as_text(choice) for choice in value]


def _as_text(value: object) -> str:
    if value is None or isinstance(value, dict | list):
        raise InputError(
            f"its question has {fields.describe_type(value)} where text belongs. Fix it."
        )
    return str(value)
