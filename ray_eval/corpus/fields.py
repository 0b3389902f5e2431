"""Finds a record's fields by name, whatever their case and the spaces round them."""

from collections.abc import Collection
from typing import Any

from ray_eval.core.errors import InputError, suggest
from ray_eval.spec.job import Corpus, Template, scores_in_part

_USUAL = ("text", "prompt", "completion", "messages")
BESIDE_IDS = ("labels", "attention_mask")
OF_QUESTIONS = {
    "context": ("context", "contexts"),
    "choices": ("choices",),
    "ending": ("ending", "continuation"),
    "answer": ("answer", "gold", "label"),
}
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
    return not (corpus.text_field or corpus.tokens_field or corpus.task or scores_in_part(corpus))


def decided(corpus: Corpus, names: Collection[str]) -> Corpus:
    return corpus.model_copy(update=_chosen(names))


def with_chats(corpus: Corpus, first: dict[str, Any]) -> Corpus:
    """A completion that is a list is a chat, and so is the prompt before it."""
    if not (corpus.completion_field and isinstance(get(first, corpus.completion_field), list)):
        return corpus
    as_chat = {"messages_field": corpus.completion_field, "completion_field": None}
    return corpus.model_copy(update=as_chat)


def hold_question(names: Collection[str]) -> bool:
    has = {part: any(_key(n, names) for n in usual) for part, usual in OF_QUESTIONS.items()}
    return has["context"] and (has["choices"] or has["ending"])


def _chosen(names: Collection[str]) -> dict[str, Any]:
    def has(*wanted: str) -> bool:
        return all(_key(name, names) is not None for name in wanted)

    if has("text"):
        return {"text_field": "text"}
    if has("prompt", "completion"):
        return {"prompt_field": "prompt", "completion_field": "completion"}
    for chat in filter(has, ("messages", "conversations")):
        return {"messages_field": chat}
    if has("instruction", "output"):
        return {"prompt_field": "instruction", "input_field": "input", "completion_field": "output"}
    if has("input_ids"):
        return {"tokens_field": "input_ids"}
    return {"task": Template()} if hold_question(names) else {"text_field": "text"}


def are_named(corpus: Corpus) -> bool:
    """Whether the job asks for fields, which a bare text lacks."""
    return bool(corpus.id_field or corpus.domain_field or content_field(corpus) != "text")


def content_field(corpus: Corpus) -> str:
    parts = "context" if corpus.task else corpus.messages_field or corpus.completion_field
    return parts or corpus.tokens_field or corpus.text_field or "text"


def has_content(names: Collection[str], corpus: Corpus) -> bool:
    corpus = decided(corpus, names) if is_undecided(corpus) else corpus
    return bool(corpus.task) or any(_reaches(content_field(corpus), name) for name in names)


def wanted(columns: list[str], corpus: Corpus) -> list[str]:
    """Those that hold a field of the job, or a record that it lies in."""
    named: list[str | None] = [*_USUAL] if is_undecided(corpus) else []
    corpus = decided(corpus, columns) if is_undecided(corpus) else corpus
    named += [content_field(corpus), corpus.prompt_field, corpus.input_field]
    named += [corpus.id_field or "id", corpus.domain_field]
    named += columns if corpus.task else ()
    named += ["tools"] * scores_in_part(corpus)
    named += BESIDE_IDS if corpus.tokens_field else ()
    named += ["system"] * (corpus.messages_field == "conversations")
    chosen = [name for name in columns if any(_reaches(field, name) for field in named if field)]
    for name in (name for name in chosen if chosen.count(name) > 1):
        raise InputError(f"{chosen.count(name)} columns are named {name!r}. Rename one.")
    return chosen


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
    return f"{_folded(field)}.".startswith(f"{_folded(column)}.")


def _folded(name: str) -> str:
    return name.strip().casefold()


def _paths(record: dict[str, Any]) -> list[str]:
    nested = [f"{k}.{inner}" for k, v in record.items() if isinstance(v, dict) for inner in v]
    return [*record, *nested]
