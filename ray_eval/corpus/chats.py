"""Reads a chat from a record, in the layouts of TRL, LLaMA-Factory and OpenAI."""

import difflib
import itertools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import fields, limits
from ray_eval.corpus.cells import is_null, unpacked
from ray_eval.corpus.field_names import MEDIA_FIELDS, fold
from ray_eval.corpus.fields import Record
from ray_eval.corpus.messages import (
    CALLS_AS_TEXT,
    REASONING_FIELDS,
    ROLES,
    SPEAKERS,
    Message,
    as_function,
    is_message,
    is_scored,
    plain_content,
    read_functions,
    read_message,
    texts_of_turn,
)
from ray_eval.spec.job import Corpus

# Transformers takes these for its own arguments, and does not pass them on as they are.
_NOT_VARIABLES = {
    *("chat_template", "add_generation_prompt", "continue_final_message"),
    *("messages", "conversations", "tokenize", "truncation", "max_length", "padding"),
    "return_assistant_tokens_mask",
}


class Chat(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else its template is given: the tools, and the record's `chat_template_kwargs`."""
    place: object
    scored: list[bool]
    """Whether each message is scored."""

    @property
    def tools(self) -> list[dict[str, Any]]:
        return list(self.variables.get("tools", ()))

    @property
    def contents(self) -> list[str]:
        return [plain_content(message) for message in self.messages]

    @property
    def scored_text(self) -> str:
        """Returns the reasoning and the content of the scored turns."""
        return "".join(
            text.text
            for message in itertools.compress(self.messages, self.scored)
            for text in texts_of_turn(message)
            if text.part.is_text
        )

    @property
    def scored_calls(self) -> str:
        """Returns the tool calls of the scored turns, in a form that needs no template."""
        return "".join(map(_calls_in, itertools.compress(self.messages, self.scored)))

    @property
    def beside_content(self) -> list[str]:
        """Returns its reasoning fields, its tool calls and its variables."""
        texts = []
        for message in self.messages:
            texts += [str(message.get(field, "")) for field in REASONING_FIELDS]
            texts.append(_calls_in(message))
        if self.variables:
            texts.append(json.dumps(self.variables, default=str))
        return [text for text in texts if text]


def read_beside(record: Record, corpus: Corpus) -> Record:
    """Returns the fields that go with a prompt or a chat, under their usual names."""
    tops = {fold(key).partition(".")[0] for key in record}  # A search that fails is slow.
    beside = {}
    for path, name in fields.beside_chat(corpus).items():
        is_there = path.partition(".")[0] in tops
        if is_there and (name not in beside or _optional(record, path) is not None):
            beside[name] = fields.get(record, path, None)
    return beside


def read_chat(record: Record, corpus: Corpus, place: object) -> Chat:
    """Returns the chat in the order of its fields: system, history, prompt and messages."""
    beside = read_beside(record, corpus)
    check_no_media(beside, corpus)
    _check_not_flattened(record, corpus)
    field = corpus.messages_field or ""
    own = _read_messages(record, field, "assistant" if corpus.prompt_field else None)
    prompt = _read_prompt(record, corpus, own)
    turns = [(message, False) for message in prompt] + [(one, is_scored(one)) for one in own]
    start = int(_opens_with_system(prompt + own))
    turns[start:start] = [(one, is_scored(one)) for one in _read_history(beside, prompt + own)]
    system = beside.get("system")
    if system and not is_null(system) and turns and not _opens_with_system([turns[0][0]]):
        turns.insert(0, (read_message({"role": "system", "content": system}), False))

    messages = [message for message, _ in turns]
    scored = [is_target for _, is_target in turns]
    if _optional(beside, "kto_tag") is not None:  # It judges the last turn alone.
        scored[:-1] = [False] * len(scored[:-1])
    if len(messages) > limits.MESSAGES:
        raise InputError(f"a chat may have {limits.MESSAGES:,} messages at most. Split it.")
    _check_roles(messages)
    _check_has_answer(beside, messages, field)
    return _without_padding(Chat(messages, _read_variables(beside), place, scored))


def check_not_chat(beside: Record, corpus: Corpus) -> None:
    """Refuses a prompt and completion with a field that only a chat's template can place."""
    # TRL leaves `tools` beside the prompts that it has rendered, but Alpaca's are never rendered.
    names = ["system", "history", *(["tools"] if corpus.input_field else [])]
    name = _first_given(beside, names, corpus)
    if name:
        second = f" --input-field {corpus.input_field}" if corpus.input_field else ""
        raise InputError(
            f"the field {name!r} has no place in a plain prompt. To score the record as a chat, "
            f"as LLaMA-Factory does, give --prompt-field {corpus.prompt_field}{second} "
            f"--messages-field {corpus.completion_field}. Or remove that field."
        )


def check_no_media(beside: Record, corpus: Corpus) -> None:
    name = _first_given(beside, MEDIA_FIELDS, corpus)
    if name:
        raise InputError(
            f"the field {name!r} is part of the prompt, and only text can be scored. Remove such "
            "records, or that field to score their text alone."
        )


def holds_chat(record: Record, corpus: Corpus) -> bool:
    """Says whether a prompt and its completion are messages, and not texts."""
    field = corpus.completion_field or ""
    completion = fields.get(record, field, None)
    prompt = fields.get(record, corpus.prompt_field or "", None)
    if isinstance(completion, list):
        return True
    if not _spells_chat(completion):
        return False
    # After a plain prompt, a whole chat may be what the model was asked to write.
    return _spells_chat(prompt) or _first_role(completion) == "assistant"


def _first_role(chat: object) -> object:
    found = unpacked(chat)
    first = found[0] if isinstance(found, list) else found
    speaker = first.get("role") or first.get("from")
    return SPEAKERS.get(speaker, speaker)


def _spells_chat(value: object) -> bool:
    """An answer may be JSON too, so only whole messages count."""
    found = unpacked(value)
    listed = found if isinstance(found, list) else [found]
    keys = {"content", "value", "tool_calls"}
    return bool(listed) and all(is_message(one) and one.keys() & keys for one in listed)


def _optional(record: Record, name: str) -> Any:
    value = unpacked(fields.get(record, name, None))
    return None if is_null(value) or value in ("", "null") else value


def _first_given(beside: Record, names: Iterable[str], corpus: Corpus) -> str | None:
    """Returns the first of these fields that is not empty, and that the job has no use for."""
    spare = beside.keys() - {fold(name) for name in (corpus.id_field, corpus.domain_field) if name}
    return next((name for name in names if name in spare and _optional(beside, name)), None)


def _read_messages(record: Record, field: str, role_of_text: str | None) -> list[Message]:
    given = fields.get(record, field)
    if given is None:
        return []
    if isinstance(given, str) and role_of_text and not _spells_chat(given):
        return [{"role": role_of_text, "content": given}]
    found = unpacked(given)
    listed = found if isinstance(found, list) else [found]
    if all(map(is_message, listed)):
        return [read_message(message) for message in listed]
    raise InputError(
        f"the field {field!r} is not a list of messages. Write each as "
        '{"role": "user", "content": "..."}.'
    )


def _read_prompt(record: Record, corpus: Corpus, following: list[Message]) -> list[Message]:
    if not corpus.prompt_field:
        return []
    prompt = _read_messages(record, corpus.prompt_field, "user")
    if prompt and following and plain_content(prompt[0]) in _questions(following[:2]):
        raise InputError(
            f"the field {corpus.messages_field!r} repeats {corpus.prompt_field!r}. Remove "
            "--prompt-field."
        )
    second = fields.get(record, corpus.input_field, None) if corpus.input_field else None
    if not second or is_null(second):
        return prompt
    parts = [*map(plain_content, prompt[-1:]), str(second)]
    return [*prompt[:-1], {"role": "user", "content": "\n".join(filter(None, parts))}]


def _opens_with_system(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "developer")


def _questions(messages: list[Message]) -> list[str]:
    asking = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
    return [plain_content(message) for message in asking]


def _read_history(beside: Record, following: list[Message]) -> list[Message]:
    """Reads earlier turns, unless the chat that was made of them has them already."""
    entries = _optional(beside, "history") or []
    history = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if is_message(entry):
            history.append(read_message(entry))
        elif isinstance(entry, list) and [type(text) for text in entry] == [str, str]:
            history.append({"role": "user", "content": entry[0]})
            history.append({"role": "assistant", "content": entry[1]})
        else:
            raise InputError(
                "the field 'history' is not a list of earlier turns. Write each as "
                "[question, answer], or rename the field."
            )
    said = [plain_content(message) for message in following[: len(history) + 1]]
    is_repeated = all(plain_content(message) in said for message in history)
    return [] if is_repeated and len(following) > len(history) else history


def _check_roles(messages: list[Message]) -> None:
    """A template may have roles of its own, but the assistant under another name goes unscored."""
    known = [*ROLES, *SPEAKERS]
    roles = [message["role"] for message in messages]
    for before, role, after in zip([None, *roles], roles, [*roles[1:], "user"], strict=False):
        if role in ROLES:
            continue
        is_misspelt = difflib.get_close_matches(role.casefold(), known, cutoff=0.8)
        is_answer = after == "user" and before not in (None, "system", "developer", "assistant")
        if is_misspelt or is_answer:
            raise InputError(f"{role!r} is not a role. {suggest(role, known)}")


def _check_has_answer(beside: Record, messages: list[Message], field: str) -> None:
    """In a preference pair the chat is the prompt, and its earlier turns are not the answer."""
    is_open = bool(messages) and messages[-1]["role"] != "assistant"
    if is_open and not field.endswith("chosen") and _optional(beside, "chosen"):
        raise InputError(
            "its answer is in the field 'chosen'. To score that, give "
            f"--prompt-field {field} --messages-field chosen."
        )


def _check_not_flattened(record: Record, corpus: Corpus) -> None:
    """A column for each variable loses their types in a CSV file, and gains nulls in any."""
    for key in record:
        parent, is_flattened, _ = fold(key).partition("chat_template_kwargs.")
        if is_flattened and f"{parent}chat_template_kwargs" in fields.beside_chat(corpus):
            raise InputError(
                f"{key!r} is a column of its own. Keep 'chat_template_kwargs' whole, in one field."
            )


def _read_variables(beside: Record) -> dict[str, Any]:
    variables = _optional(beside, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise InputError(
            "the field 'chat_template_kwargs' is not a record. Write it as "
            '{"enable_thinking": false}.'
        )
    refused = sorted(variables.keys() & _NOT_VARIABLES)
    if refused:
        raise InputError(
            f"'chat_template_kwargs' has {refused[0]!r}, which is not a variable of a template. "
            "Remove it."
        )
    tools = read_functions(variables.get("tools") or _optional(beside, "tools"), "tools")
    functions = read_functions(_optional(beside, "functions"), "functions")
    tools = tools or [as_function(function) for function in functions]
    others = {name: value for name, value in variables.items() if name != "tools"}
    return others | {"tools": tools} if tools else others  # Llama's would announce an empty list.


def _without_padding(chat: Chat) -> Chat:
    """JSON that is exported from a table keeps its padding. No real parameter of a tool is null."""
    functions = (tool.get("function") or tool for tool in chat.tools)
    schemas = (one.get("parameters") for one in functions if isinstance(one, dict))
    listed = (schema.get("properties") for schema in schemas if isinstance(schema, dict))
    if not any(isinstance(one, dict) and None in one.values() for one in listed):
        return chat
    messages = [
        message | {"tool_calls": _without_nulls(message["tool_calls"])}
        if "tool_calls" in message
        else message
        for message in chat.messages
    ]
    return chat._replace(messages=messages, variables=_without_nulls(chat.variables))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _calls_in(message: Message) -> str:
    if CALLS_AS_TEXT in message:
        return str(message[CALLS_AS_TEXT])
    calls = message.get("tool_calls")
    return json.dumps(calls, default=str) if calls else ""
