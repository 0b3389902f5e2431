"""Reads a chat from a record, renders it with a model's template, and finds the scored turns."""

import contextlib
import json
import os
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError, suggest, summarize
from ray_eval.corpus import fields, limits
from ray_eval.corpus.fields import Record

Message = dict[str, Any]

_ROLES = ("assistant", "developer", "function", "ipython", "system", "tool", "user")
_SHARE_GPT_SPEAKERS: dict[str, Message] = {
    "human": {"role": "user"},
    "gpt": {"role": "assistant"},
    "observation": {"role": "tool"},
    "function_call": {"role": "assistant", "weight": 0},  # Tool calls are never scored.
}
# Some templates state today's date, which would change the text every night.
_TODAY = datetime(2025, 1, 1)
_PLACEHOLDER = "\ue000turn\ue001"


class Chat(NamedTuple):
    messages: list[Message]
    """Each has a `role`, and its `content` as one text."""
    tools: list[Any] | None
    place: object
    scored: list[bool]
    """Whether each message is scored."""

    @property
    def scored_text(self) -> str:
        pairs = zip(self.messages, self.scored, strict=True)
        return "".join(message["content"] for message, is_scored in pairs if is_scored)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: tuple[tuple[str, str], ...]
    tool_source: str | None = None
    """The model's `tool_use` template, for chats that have tools."""

    def render(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), _ = render_jinja_template(
            [messages],
            tools,
            chat_template=self.tool_source if tools and self.tool_source else self.source,
            strftime_now=_TODAY.strftime,
            **dict(self.special_tokens),
        )
        return str(text)

    def segments(self, chat: Chat) -> list[str]:
        """Returns the rendered chat, cut so that every second segment is a scored turn."""
        try:
            text = self.render(chat.messages, chat.tools)
            text.encode()  # This refuses half a character in any of the chat's fields.
            cuts = [0]
            for number, message in enumerate(chat.messages):
                if chat.scored[number] and message["content"]:
                    cuts += self._find_turn(chat, number, text, cuts[-1])
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"{chat.place}: the model's chat template cannot render this ({summarize(error)}). "
                "Fix the chat, or leave it out with --exclude-ids."
            ) from None
        return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]

    def _find_turn(self, chat: Chat, number: int, text: str, earliest: int) -> tuple[int, int]:
        """Returns the span of `text` that changes with a turn's content.

        Searching for the content would not do, since a template may trim or rewrite it.
        """
        messages = list(chat.messages)
        messages[number] = messages[number] | {"content": _PLACEHOLDER}
        before, placeholder, after = self.render(messages, chat.tools).partition(_PLACEHOLDER)
        start = _common_prefix_length(before, text)
        if not placeholder or _PLACEHOLDER in after or start < earliest:
            raise InputError(f"it does not hold message {number + 1} once")
        return start, len(text) - _common_prefix_length(after[::-1], text[start:][::-1])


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


def _common_prefix_length(part: str, text: str) -> int:
    if text.startswith(part):  # This is the usual case, and far quicker.
        return len(part)
    return len(os.path.commonprefix([part, text]))  # noqa: RUF071 (these are not paths)
