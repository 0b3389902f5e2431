"""Renders a chat by a model's own template, and finds the assistant's turns in the result."""

import os
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ray_eval.core.errors import InputError, summarize
from ray_eval.corpus.documents import Chat

# Some templates state today's date, which would make each night's text another.
_TODAY = datetime(2025, 1, 1)
_MARK = "\ue000turn\ue001"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: tuple[tuple[str, str], ...]
    tool_source: str | None = None
    """The model's `tool_use` template, for chats that have tools."""

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), _ = render_jinja_template(
            [messages],
            tools,
            chat_template=self.tool_source if tools and self.tool_source else self.source,
            strftime_now=_TODAY.strftime,
            **dict(self.special_tokens),
        )
        return str(text)

    def stretches(self, chat: Chat) -> list[str]:
        """The rendered chat, cut so that every second stretch is a turn of the assistant."""
        try:
            text = self.render(chat.messages, chat.tools)
            text.encode()  # half a character may lie in any of its fields
            cuts = [0]
            for number, message in enumerate(chat.messages):
                if chat.scored[number] and message["content"]:
                    cuts += self._turn(chat, number, text, cuts[-1])
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"{chat.place}: the model's chat template cannot render this ({summarize(error)}). "
                "Fix the chat, or leave it out with --exclude-ids."
            ) from None
        return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]

    def _turn(self, chat: Chat, number: int, text: str, earliest: int) -> tuple[int, int]:
        """What changes with a turn's content, which the template may trim or rewrite."""
        marked = list(chat.messages)
        marked[number] = marked[number] | {"content": _MARK}
        before, mark, after = self.render(marked, chat.tools).partition(_MARK)
        start = _shared(before, text)
        if not mark or _MARK in after or start < earliest:
            raise InputError(f"it does not hold message {number + 1} once")
        return start, len(text) - _shared(after[::-1], text[start:][::-1])


def _shared(part: str, text: str) -> int:
    """The length of their common beginning."""
    return len(part if text.startswith(part) else os.path.commonprefix([part, text]))  # noqa: RUF071
