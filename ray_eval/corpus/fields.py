"""Finds a record's fields by name, whatever their case and the spaces round them."""

from collections.abc import Collection
from typing import Any

from ray_eval.errors import InputError, suggest
from ray_eval.job import Corpus

_USUAL = ("text", "prompt", "completion", "messages")
_REQUIRED: Any = object()


def get(record: dict[str, Any], name: str, default: Any = _REQUIRED) -> Any:
    """A dot in the name goes into a nested record."""
    if name in record:
        return record[name]
    if (key := _key(name, record)) is not None:
        return record[key]
    value: Any = record
    for step in name.split("."):
        if value is None:
            break
        if not isinstance(value, dict) or (key := _key(step, value)) is None:
            if default is _REQUIRED:
                raise InputError(missing(name, _paths(record)))
            return default
        value = value[key]
    return value


def is_undecided(corpus: Corpus) -> bool:
    """Whether the job leaves it to the first record to say where the text is."""
    return content_field(corpus) == "text" and not corpus.completion_field


def decided(corpus: Corpus, names: Collection[str]) -> Corpus:
    text, prompt, completion, messages = (_key(name, names) is not None for name in _USUAL)
    if not text and prompt and completion:
        return corpus.model_copy(
            update={"prompt_field": "prompt", "completion_field": "completion"}
        )
    if not text and messages:
        return corpus.model_copy(update={"messages_field": "messages"})
    return corpus


def content_field(corpus: Corpus) -> str:
    return corpus.messages_field or corpus.completion_field or corpus.text_field


def has_content(names: Collection[str], corpus: Corpus) -> bool:
    field = content_field(decided(corpus, names) if is_undecided(corpus) else corpus)
    return any(_reaches(field, name) for name in names)


def is_wanted(column: str, corpus: Corpus) -> bool:
    named = [content_field(corpus), corpus.prompt_field, corpus.id_field or "id"]
    named += [corpus.domain_field, corpus.messages_field and "tools"]
    return any(_reaches(field, column) for field in named if field)


def missing(field: str, present: list[str]) -> str:
    cure = suggest(field, present) if present else "The record has no fields."
    if cure.startswith("Did") and len(present) > 1:
        cure += f" {suggest('', present)}"
    return f"there is no field {field!r}. {cure} Name fields with flags such as --text-field."


def kind(value: object) -> str:
    kinds = {dict: "a record", list: "a list", str: "a string", int: "a number", float: "a number"}
    return "null" if value is None else kinds.get(type(value), f"a {type(value).__name__} value")


def _key(name: str, keys: Collection[str]) -> str | None:
    if name in keys:
        return name
    folded = _folded(name)
    found = [key for key in keys if _folded(key) == folded]
    if len(found) > 1:
        raise InputError(f"the field {name!r} may be {found[0]!r} or {found[1]!r}. Name one.")
    return found[0] if found else None


def _reaches(field: str, column: str) -> bool:
    return _folded(column) in (_folded(field), _folded(field.partition(".")[0]))


def _folded(name: str) -> str:
    return name.strip().casefold()


def _paths(record: dict[str, Any]) -> list[str]:
    nested = [f"{k}.{inner}" for k, v in record.items() if isinstance(v, dict) for inner in v]
    return [*record, *nested]
