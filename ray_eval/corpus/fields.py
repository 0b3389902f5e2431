"""Finds a record's fields by name, whatever their case and the spaces round them."""

import functools
from collections.abc import Collection
from typing import Any

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import token_fields
from ray_eval.corpus.field_names import MEDIA_FIELDS, fold
from ray_eval.spec.job import Corpus, Template, scores_in_part

Record = dict[str, Any]

QUESTION_FIELDS = {
    "context": ("context", "contexts", "query", "context_options"),
    "choices": ("choices",),
    "ending": ("ending", "continuation"),
    "answer": ("answer", "gold", "label"),
}
"""The usual names for each part of a question."""

_BESIDE_A_CHAT = (
    *("system", "history", "tools", "functions", "chat_template_kwargs", "kto_tag", "chosen"),
    *MEDIA_FIELDS,
)
"""The fields of TRL, LLaMA-Factory and OpenAI that change a prompt, or which turns are scored."""

_REQUIRED: Any = object()


def get(record: Record, name: str, default: Any = _REQUIRED) -> Any:
    """Returns a field's value. A dot in the name goes into a nested record."""
    if name in record:
        return record[name]
    key = _matching_key(name, record)
    if key is not None:
        return record[key]
    value: Any = record
    for step in name.split("."):
        if value is None:
            break
        key = _matching_key(step, value) if isinstance(value, dict) else None
        if key is None:
            if default is _REQUIRED:
                raise InputError(missing_message(name, _dotted_names(record)))
            return default
        value = value[key]
    return value


def is_undecided(corpus: Corpus) -> bool:
    """Says whether the job leaves it to the first record to show where the text is."""
    return not (corpus.text_field or corpus.tokens_field or corpus.task or scores_in_part(corpus))


def decide(corpus: Corpus, names: Collection[str]) -> Corpus:
    """Returns the corpus with its fields chosen from these names, unless the job has chosen."""
    return corpus.model_copy(update=_default_fields(names)) if is_undecided(corpus) else corpus


def hold_question(names: Collection[str]) -> bool:
    def has(part: str) -> bool:
        return any(_matching_key(name, names) for name in QUESTION_FIELDS[part])

    return has("context") and (has("choices") or has("ending"))


def are_named(corpus: Corpus) -> bool:
    """Says whether the job asks for fields, which a bare text does not have."""
    return bool(corpus.id_field or corpus.domain_field or content_field(corpus) != "text")


def content_field(corpus: Corpus) -> str:
    """Returns the name of the field that holds what is scored."""
    if corpus.task:
        return "context"
    return (
        corpus.messages_field
        or corpus.completion_field
        or corpus.tokens_field
        or corpus.text_field
        or "text"
    )


def has_content(names: Collection[str], corpus: Corpus) -> bool:
    corpus = decide(corpus, names)
    return bool(corpus.task) or any(_lies_in(content_field(corpus), name) for name in names)


def wanted(columns: list[str], corpus: Corpus) -> list[str]:
    """Returns the columns that hold the job's fields."""
    needed: list[str | None] = []
    if is_undecided(corpus):
        needed += ["text", "prompt", "completion", "messages"]
        if token_fields.may_mark_ids(columns):  # The first record's values will tell.
            needed += ["input_ids", *token_fields.beside_ids(columns, "input_ids")]
    corpus = decide(corpus, columns)
    needed += [content_field(corpus), corpus.prompt_field, corpus.input_field]
    needed += [corpus.id_field or "id", corpus.domain_field]
    if corpus.task:
        needed += columns
    if scores_in_part(corpus):
        needed += beside_chat(corpus)
    if corpus.tokens_field:
        needed += token_fields.beside_ids(columns, corpus.tokens_field)

    chosen = [name for name in columns if any(_lies_in(field, name) for field in needed if field)]
    for name in chosen:
        if chosen.count(name) > 1:
            raise InputError(f"{chosen.count(name)} columns are named {name!r}. Rename one.")
    return chosen


def beside_chat(corpus: Corpus) -> dict[str, str]:
    """Returns the fields that go with a chat, at the top of a record or nested as the chat is."""
    chat = corpus.messages_field, corpus.prompt_field
    return _beside(chat, (*chat, corpus.input_field, corpus.completion_field))


@functools.cache
def _beside(chat: tuple[str | None, ...], used: tuple[str | None, ...]) -> dict[str, str]:
    parents = ["", *(fold(name[: name.rfind(".") + 1]) for name in chat if name)]
    paths = {parent + name: name for parent in parents for name in _BESIDE_A_CHAT}
    return {
        path: name
        for path, name in paths.items()
        if not any(_lies_in(field, path) for field in used if field)
    }


def is_of_chat(column: str, corpus: Corpus) -> bool:
    """Says whether a column is part of a prompt or a chat, and so is read whole."""
    own = (corpus.messages_field, corpus.prompt_field)
    names = [fold(name) for name in (*own, *beside_chat(corpus)) if name]
    return scores_in_part(corpus) and fold(column) in names


def missing_message(field: str, present: list[str]) -> str:
    cure = suggest(field, present) if present else "The record has no fields."
    if cure.startswith("Did") and len(present) > 1:
        cure += f" {suggest('', present)}"
    return f"there is no field {field!r}. {cure} Name fields with flags such as --text-field."


def describe_type(value: object) -> str:
    if value is None:
        return "null"
    words = {dict: "a record", list: "a list", str: "a string", int: "a number", float: "a number"}
    return words.get(type(value), f"a {type(value).__name__} value")


def _default_fields(names: Collection[str]) -> dict[str, Any]:
    def has(name: str) -> bool:
        return _matching_key(name, names) is not None

    if isinstance(names, dict) and token_fields.marks_ids(names):
        return {"tokens_field": "input_ids"}
    if has("text"):
        return {"text_field": "text"}
    if has("prompt") and has("completion"):
        return {"prompt_field": "prompt", "completion_field": "completion"}
    if has("messages"):
        return {"messages_field": "messages"}
    if has("conversations"):
        return {"messages_field": "conversations"}
    if has("instruction") and has("output"):
        return {"prompt_field": "instruction", "input_field": "input", "completion_field": "output"}
    if has("input_ids"):
        return {"tokens_field": "input_ids"}
    if hold_question(names):
        return {"task": Template()}
    return {"text_field": "text"}


def _matching_key(name: str, keys: Collection[str]) -> str | None:
    if name in keys:
        return name
    folded = fold(name)
    found = [key for key in keys if fold(key) == folded]
    if len(found) > 1:
        raise InputError(f"the field {name!r} may be {found[0]!r} or {found[1]!r}. Name one.")
    return found[0] if found else None


def _lies_in(field: str, column: str) -> bool:
    """Says whether the field is this column, or is nested in it."""
    return f"{fold(field)}.".startswith(f"{fold(column)}.")


def flattened(record: Record) -> Record:
    """Returns the record with its nested fields under dotted names, as a table's rows have them."""
    flat: Record = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": item for inner, item in flattened(value).items()}
        else:
            flat[name] = value
    return flat


def _dotted_names(record: Record) -> list[str]:
    names = list(record)
    for name, value in record.items():
        if isinstance(value, dict):
            names += [f"{name}.{inner}" for inner in value]
    return names
