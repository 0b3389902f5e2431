"""Makes a question of a record, by its own fields or by a job's template, which is only text."""

import contextlib
import json
import re
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.tasks.questions import Question
from ray_eval.spec.job import Template

Record = dict[str, Any]

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def by_template(record: Record, template: Template) -> Question:
    def part(name: str) -> Any:
        if (given := getattr(template, name)) is None:
            return _usual(record, name)
        if isinstance(given, str) and (alone := _PLACE.fullmatch(given)) and alone[1]:
            return fields.get(record, alone[1])  # which may be a list or a number
        return (
            filled(given, record) if isinstance(given, str) else [filled(g, record) for g in given]
        )

    intro, context = filled(template.intro, record), part("context")
    has_choices = template.choices or (not template.ending and _has(record, "choices"))
    if has_choices:
        return Question([_text(context)], _choices(part("choices")), part("answer"), intro)
    ending = [_text(part("ending"))]
    if isinstance(context, list) or (not template.context and fields.get(record, "contexts", None)):
        return Question(_choices(context), ending, part("answer"), intro)
    return Question([_text(context)], ending, None, intro)


def filled(template: str, record: Record) -> str:
    """With each {field} replaced. What a field holds is never read as a template."""
    return _PLACE.sub(
        lambda found: _text(fields.get(record, found[1])) if found[1] else found[0][0], template
    )


def _has(record: Record, part: str) -> bool:
    return any(fields.get(record, name, None) is not None for name in fields.OF_QUESTIONS[part])


def _usual(record: Record, part: str) -> Any:
    values = (fields.get(record, name, None) for name in fields.OF_QUESTIONS[part])
    if (found := next((value for value in values if value is not None), None)) is None:
        name = "choices" if part == "ending" else part
        raise InputError(
            f"it has no {name!r}. Fix the record, or say where that is in the corpus's 'task'."
        )
    return found


def _choices(given: object) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):  # a CSV file holds a list as JSON
        given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, list):
        raise InputError(f'its choices are {fields.kind(given)}. Give a list, as ["yes", "no"].')
    if len(given) < 2:
        raise InputError(
            f"it has {len(given)} choice(s). Give two or more, or in their place an 'ending' that "
            "the model must write."
        )
    return [_text("" if one is None else one) for one in given]


def _text(value: object) -> str:
    if value is None or isinstance(value, dict | list):
        raise InputError(f"its question has {fields.kind(value)} where text belongs. Fix it.")
    return str(value)
