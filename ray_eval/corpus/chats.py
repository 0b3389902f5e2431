"""Reads a chat from a record, and renders it with a model's template."""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import fields, limits
from ray_eval.corpus.fields import Record
from ray_eval.corpus.segments import TurnPart

Message = dict[str, Any]

_ROLES = ("assistant", "developer", "function", "ipython", "system", "tool", "user")
_SHARE_GPT_SPEAKERS: dict[str, Message] = {
    "human": {"role": "user"},
    "gpt": {"role": "assistant"},
    "observation": {"role": "tool"},
    "function_call": {"role": "assistant", "is_tool_call": True},
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THINK_OPEN = re.compile(r"\s*<think>")
_THINK_CLOSE = "</think>"
# Some templates state today's date, which would change the text every night.
_TODAY = datetime(2025, 1, 1)


class Chat(NamedTuple):
    messages: list[Message]
    """Each has a `role`, and its `content` as one text."""
    tools: list[Any] | None
    place: object
    scored: list[bool]
    """Whether each message is scored."""

    @property
    def scored_text(self) -> str:
        """Returns the reasoning and the content of the scored turns."""
        return "".join(
            message[text.field][text.start : text.end]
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
        """Returns the reasoning fields and the tool calls of all its messages."""
        texts = []
        for message in self.messages:
            texts += [str(message.get(field, "")) for field in _REASONING_FIELDS]
            texts.append(_calls_in(message))
        return [text for text in texts if text]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: tuple[tuple[str, str], ...]
    tool_source: str | None = None
    """The model's `tool_use` template, for chats that have tools."""

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), _ = render_jinja_template(
            [messages],
            tools,
            chat_template=self.tool_source if tools and self.tool_source else self.source,
            add_generation_prompt=add_generation_prompt,
            strftime_now=_TODAY.strftime,
            **dict(self.special_tokens),
        )
        return str(text)


class TurnText(NamedTuple):
    """The characters `[start, end)` of one of a message's fields."""

    field: str
    start: int
    end: int
    part: TurnPart

    def replaced_in(self, message: Message, text: str) -> Message:
        given = message[self.field]
        return message | {self.field: given[: self.start] + text + given[self.end :]}


def texts_of_turn(message: Message) -> list[TurnText]:
    """Returns a turn's reasoning and content, which are the same whichever way they were given."""
    content = message["content"]
    texts = [
        _trimmed(message, field, 0, len(message[field]))
        for field in _REASONING_FIELDS
        if isinstance(message.get(field), str)
    ]
    start = 0
    closing = content.find(_THINK_CLOSE)
    if closing >= 0:
        opening = _THINK_OPEN.match(content)  # Some models have it in their prompt instead.
        texts.append(_trimmed(message, "content", opening.end() if opening else 0, closing))
        start = len(content) - len(content[closing + len(_THINK_CLOSE) :].lstrip())
    part = TurnPart.TOOL_CALL if message.get("is_tool_call") else TurnPart.CONTENT
    texts.append(TurnText("content", start, len(content), part))
    return [text for text in texts if text.start < text.end]


def _trimmed(message: Message, field: str, start: int, end: int) -> TurnText:
    """Returns reasoning without the spaces round it, which belong to its markup."""
    text = message[field][start:end]
    first = end - len(text.lstrip())
    return TurnText(field, first, first + len(text.strip()), TurnPart.REASONING)


def read_chat(record: Record, field: str, prompt_field: str | None, place: object) -> Chat:
    """Returns the chat in a field, after the unscored messages of the prompt field."""
    prompt = _read_messages(record, prompt_field) if prompt_field else []
    messages = _read_messages(record, field)
    scored = [False] * len(prompt) + [_is_scored(message) for message in messages]
    return Chat(prompt + messages, _read_tools(record), place, scored)


def _read_messages(record: Record, field: str) -> list[Message]:
    given = fields.get(record, field)
    if given is None:
        return []
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise _not_messages(field)
    if len(given) > limits.MESSAGES:
        raise InputError(f"a chat may have {limits.MESSAGES:,} messages at most. Split it.")
    messages = [_read_message(message, field) for message in given]

    is_share_gpt = bool(given) and given[0].get("role") is None
    if is_share_gpt and messages[0]["role"] != "system":
        system = fields.get(record, "system", None)
        if system and isinstance(system, str):
            messages.insert(0, {"role": "system", "content": system})
    return messages


def _read_message(given: Message, field: str) -> Message:
    # Parquet gives each message the keys of all, and templates ask which keys there are.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from")
        message |= _SHARE_GPT_SPEAKERS.get(speaker, {"role": speaker})
        message["content"] = message.pop("value", None)
    if "role" not in message:
        raise _not_messages(field)
    role = message["role"]
    if role not in _ROLES:
        raise InputError(f"{role!r} is not a role. {suggest(str(role), _ROLES)}")

    content = message.pop("content", None)
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    if not isinstance(content, str | None):
        raise _not_messages(field)
    return {"content": content or ""} | message


def _text_of_part(part: Any) -> str:
    text = part
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        text = part.get("text") or part.get("value") or ""
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else fields.describe_type(part)
        raise InputError(f"a message has a part that is not text ({kind}). Remove that part.")
    return text


def _is_scored(message: Message) -> bool:
    # Trainers mark a turn that is only context with a weight of 0, or with `train: false`.
    marks = (message.get(key) for key in ("weight", "train", "training"))
    return message["role"] == "assistant" and not any(mark in (0, "0") for mark in marks)


def _calls_in(message: Message) -> str:
    if message.get("is_tool_call"):
        return str(message["content"])
    calls = message.get("tool_calls")
    return json.dumps(calls, default=str) if calls else ""


def _read_tools(record: Record) -> list[Any] | None:
    tools = fields.get(record, "tools", None)
    if isinstance(tools, str):  # Parquet files often hold them as JSON.
        with contextlib.suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if tools and not isinstance(tools, list):
        raise InputError(
            f"the field 'tools' holds {fields.describe_type(tools)}. Give a list of tools."
        )
    return tools or None


def _not_messages(field: str) -> InputError:
    return InputError(
        f"the field {field!r} is not a list of messages. Write each as "
        '{"role": "user", "content": "..."}.'
    )
