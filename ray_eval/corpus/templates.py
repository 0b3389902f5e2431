"""Fills in the {fields} of a task's template from a record."""

import re
from typing import Any

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import fields
from ray_eval.corpus.cells import is_null, unpacked
from ray_eval.corpus.fields import Record
from ray_eval.spec.job import Template

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_JINJA = re.compile(r"(?<!\{)\{\{([^{}]+)\}\}")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_INDEX = re.compile(r"-?[0-9]{1,9}")
_MISSING: Any = object()


def fill(pattern: str, record: Record) -> str:
    """Replaces each {field}. What a field holds is never read as a template."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]  # A doubled brace stands for one.
        return as_text(value_of(record, match[1]), f"field {match[1]!r}")

    return _PLACEHOLDER.sub(replacement, pattern)


def evaluate(pattern: str, record: Record) -> Any:
    """Returns a lone {field}'s value, which may be a list or a number, or else the filled text."""
    lone = _PLACEHOLDER.fullmatch(pattern)
    return value_of(record, lone[1]) if lone and lone[1] else fill(pattern, record)


def is_vacant(pattern: str, record: Record) -> bool:
    """Says whether it has fields, and all of them are empty in this record."""
    values = [value_of(record, name) for name in _names_in(pattern)]
    return bool(values) and all(is_null(value) or not str(value).strip() for value in values)


def as_text(value: object, name: str) -> str:
    if isinstance(value, dict | list):
        raise InputError(
            f"its {name} is {fields.describe_type(value)}, where text belongs. Fix the record, or "
            "name a part of it in the template, as in {options[0]} or {question.stem}."
        )
    if is_null(value):
        raise InputError(f"its {name} is empty. Fix the record, or use --skip-broken.")
    return str(value)


def value_of(record: Record, name: str) -> Any:
    """Returns a field. `a.b` goes into a record or a list of records, and `a[0]` into a list."""
    value = fields.get(record, name, _MISSING)
    if value is _MISSING:
        value = _follow(record, re.sub(r"\[['\"]?(.*?)['\"]?\]", r".\1", name))
    if value is _MISSING:
        raise InputError(f"there is no field {name!r}. {suggest(name, record)}")
    return value


def has_field(record: Record, name: str) -> bool:
    return _follow(record, name) is not _MISSING


def meant_to_be_shown(template: Template, record: Record) -> Record:
    """Returns the fields that the template's author has not chosen to leave out.

    A context that has no {field} may still mention one, in another tool's notation.
    """
    if template.context is None:
        return record
    context = str(template.context)
    if _names_in(context):
        return {}
    words = set(re.findall(r"\w+", context))
    return {name: value for name, value in record.items() if name.partition(".")[0] in words}


def check_template(template: Template, record: Record) -> None:
    """Refuses a template that is written for another tool, and so would not show the record."""
    shown = [template.intro]
    for part in template.context, template.choices, template.ending:
        shown += [part] if isinstance(part, str) else part or ()

    for pattern in [*shown, template.answer or ""]:
        for jinja in _JINJA.finditer(pattern):
            for name in re.findall(r"\w+", _QUOTED.sub("", jinja[1])):
                if not name.isdigit() and has_field(record, name):
                    raise InputError(
                        f"the template has {jinja[0]!r}, and doubled braces are plain text here. "
                        f"To show the field {name!r}, write {{{name}}}."
                    )
    bare = [template.context, template.ending]
    if isinstance(template.choices, tuple) and _are_fields(template.choices, template, record):
        bare += template.choices
    for part in bare:
        if isinstance(part, str) and part.strip() and has_field(record, part.strip()):
            word = part.strip()
            raise InputError(
                f"the template has the plain word {word!r}. To show that field, write {{{word}}}."
            )
    gives_all = template.context is not None and (template.choices or template.ending)
    if gives_all and not any(map(_names_in, shown)):
        raise InputError(
            "the template shows no field, so every question would be the same. Write a field's "
            f"name in single braces. {suggest('', record)}"
        )


def _are_fields(choices: tuple[str, ...], template: Template, record: Record) -> bool:
    """Says whether all choices name fields, and are not the labels of options in the context."""
    wording = _PLACEHOLDER.sub("", str(template.context))
    names = [choice.strip() for choice in choices]
    are_labels = all(len(name) == 1 or name in wording for name in names)
    return not are_labels and all(has_field(record, name) for name in names)


def _follow(record: Record, path: str) -> Any:
    """Looks for the longest name first, since a table's nested columns come with dots in theirs."""
    value = fields.get(record, path, _MISSING)
    outer, _, step = path.rpartition(".")
    if value is _MISSING and outer:
        return _inside(unpacked(_follow(record, outer)), step)
    return value


def _inside(outer: object, step: str) -> Any:
    if outer is None:
        return None
    if isinstance(outer, dict):
        return fields.get(outer, step, _MISSING)
    if not isinstance(outer, list):
        return _MISSING
    if _INDEX.fullmatch(step):
        return outer[int(step)] if -len(outer) <= int(step) < len(outer) else None
    items = [_inside(item, step) for item in outer]
    return _MISSING if _MISSING in items else items


def _names_in(pattern: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(pattern) if name]
