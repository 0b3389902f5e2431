"""Renders a chat with a model's template, in a form that the template takes."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.core.patching import find
from ray_eval.corpus.cells import unpacked
from ray_eval.corpus.chats import Chat
from ray_eval.corpus.messages import (
    CALLS_AS_TEXT,
    ROLES,
    TOOL_ROLES,
    Message,
    as_function,
    content_texts,
    has_data,
    has_parts,
    plain_content,
    with_text,
)

# Some templates state today's date, which would change the text every night.
_TODAY = datetime(2025, 1, 1)
# Python's repr escapes these characters, so a list that is printed whole shows no mark.
_MARK = re.compile("\ue000\\d+\ue001")
_GARBLED = re.compile(f'None|"text": ?"{_MARK.pattern}')

Rewrite = Callable[[Chat], Chat]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: tuple[tuple[str, str], ...]
    tool_source: str | None = None
    """The model's `tool_use` template, for chats that have tools."""

    def render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        if self._needs_parts:
            messages = [_text_as_part(message) for message in messages]
        return self._render(
            messages, {**(variables or {}), "add_generation_prompt": add_generation_prompt}
        )

    def fitted(self, chat: Chat) -> Chat:
        """Returns the chat as it is, unless the template shows more of it in another form.

        Templates differ in the forms that they take, and drop or garble the others in silence.
        """
        rewrites = [rewrite for rewrite in _REWRITES if rewrite(chat) != chat]
        if rewrites:
            marked = _marked(chat)
            choices = [
                some
                for count in range(len(rewrites) + 1)
                for some in itertools.combinations(rewrites, count)
            ]
            fits = {some: self._fit(_rewritten(marked, some)) for some in choices}
            # If the template refuses every form, the last leaves only the real reason.
            best = max(fits, key=fits.__getitem__) if any(fits.values()) else choices[-1]
            chat = _rewritten(chat, best)
        self._check_own_roles(chat)
        return chat

    def _fit(self, marked: Chat) -> tuple[int, ...]:
        """Returns how many texts it shows, and then how few nulls and lists of parts it prints."""
        try:
            text = self.render(marked.messages, marked.variables)
        except Exception:  # A template is a program, and can fail in any way.
            return ()
        return len(set(_MARK.findall(text))), -len(_GARBLED.findall(text))

    def _check_own_roles(self, chat: Chat) -> None:
        roles = {message["role"] for message in chat.messages} - {*ROLES}
        for role in sorted(roles):
            marked = [m | {"content": _mark(0)} if m["role"] == role else m for m in chat.messages]
            if _mark(0) not in self.render(marked, chat.variables):
                raise InputError(f"it has no place for the role {role!r}")

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates read only parts, which their processors make."""

        def shows(message: Message) -> bool:
            try:
                return _mark(0) in self._render([message], {})
            except Exception:
                return False

        question = {"role": "user", "content": _mark(0)}
        return not shows(question) and shows(_text_as_part(question))

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        has_tools = variables.get("tools") and self.tool_source
        (text,) = _render_all(
            [messages],
            chat_template=self.tool_source if has_tools else self.source,
            **{"strftime_now": _TODAY.strftime, **dict(self.special_tokens), **variables},
        )
        return str(text)


def _render_all(chats: list[list[Message]], **arguments: Any) -> Any:
    """Transformers' documented way imports torch, so it is taken only if the other has gone."""
    render = find("transformers.utils.chat_template_utils:render_jinja_template")
    if render:
        return render(chats, **arguments)[0]
    from transformers import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase().apply_chat_template(chats, tokenize=False, **arguments)


def with_functions(records: Sequence[dict[str, Any]], change: Callable[[Any], Any]) -> list[Any]:
    """Changes the function of each tool or call, whether it is nested under that key or bare."""
    return [
        one | {"function": change(one["function"])}
        if isinstance(one.get("function"), dict)
        else change(one)
        for one in records
    ]


def _text_as_part(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _null_as_empty(message: Message) -> Message:
    return message | {"content": ""} if message.get("content") is None else message


def _parts_as_text(message: Message) -> Message:
    if not has_parts(message):
        return message
    texts = {"text": "", "thinking": ""}
    for part in message["content"]:
        texts[part["type"]] += part[part["type"]]
    reasoning = {"reasoning_content": texts["thinking"]} if texts["thinking"] else {}
    return message | {"content": texts["text"]} | reasoning


def _data_as_text(message: Message) -> Message:
    return message | {"content": plain_content(message)} if has_data(message) else message


def _usual_role(message: Message) -> Message:
    usual = dict.fromkeys(TOOL_ROLES, "tool") | {"developer": "system"}
    return message | {"role": usual.get(message["role"], message["role"])}


def _other_arguments(message: Message) -> Message:
    """OpenAI gives a call's arguments as a string of JSON, and Transformers as a record."""

    def change(call: dict[str, Any]) -> dict[str, Any]:
        given = call.get("arguments")
        if isinstance(given, dict):
            return call | {"arguments": json.dumps(given, ensure_ascii=False, default=str)}
        return call | {"arguments": unpacked(given)} if given else call

    if not message.get("tool_calls"):
        return message
    return message | {"tool_calls": with_functions(message["tool_calls"], change)}


def _calls_as_text(message: Message) -> Message:
    if CALLS_AS_TEXT not in message:
        return message
    without = {key: value for key, value in message.items() if key != "tool_calls"}
    return without | {"content": message[CALLS_AS_TEXT]}


def _tools_as_functions(chat: Chat) -> Chat:
    tools = [tool if "type" in tool else as_function(tool) for tool in chat.tools]
    return chat._replace(variables=chat.variables | {"tools": tools}) if tools else chat


def _for_each(change: Callable[[Message], Message]) -> Rewrite:
    return lambda chat: chat._replace(messages=[change(message) for message in chat.messages])


_REWRITES = [
    _for_each(_null_as_empty),
    _for_each(_parts_as_text),
    _for_each(_data_as_text),
    _for_each(_usual_role),
    _for_each(_other_arguments),
    _for_each(_calls_as_text),
    _tools_as_functions,
]


def _rewritten(chat: Chat, rewrites: Sequence[Rewrite]) -> Chat:
    for rewrite in rewrites:
        chat = rewrite(chat)
    return chat


def _marked(chat: Chat) -> Chat:
    """Returns a chat of the same form, whose texts and names can be found once it is rendered."""
    marks = map(_mark, itertools.count())

    def marked_function(function: dict[str, Any]) -> dict[str, Any]:
        function = function | {"name": next(marks)}
        given = function.get("arguments")
        if not isinstance(unpacked(given), dict):
            return function
        arguments = {name: next(marks) for name in unpacked(given)}
        as_text = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": as_text if isinstance(given, str) else arguments}

    def marked_message(message: Message) -> Message:
        for path, text in list(content_texts(message)):
            message = with_text(message, path, text and next(marks))
        if message.get("tool_calls"):
            calls = with_functions(message["tool_calls"], marked_function)
            message = message | {"tool_calls": calls}
        if CALLS_AS_TEXT in message:
            both = [message["content"], message.get("tool_calls")]
            message = message | {CALLS_AS_TEXT: json.dumps(both, ensure_ascii=False, default=str)}
        return message

    tools = {"tools": with_functions(chat.tools, marked_function)} if chat.tools else {}
    return _for_each(marked_message)(chat)._replace(variables=chat.variables | tools)


def _mark(number: int) -> str:
    return f"\ue000{number}\ue001"
