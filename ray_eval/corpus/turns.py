"""Finds what the assistant emits in a chat as a model's template renders it.

A template is a program, which may trim, rewrite or drop what it is given. So nothing is looked for
by its text. The chat is rendered again with one thing changed, and the two are compared.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ray_eval.core.errors import InputError, summarize
from ray_eval.corpus.chat_templates import ChatTemplate, with_functions
from ray_eval.corpus.chats import Chat
from ray_eval.corpus.messages import Message, TurnText, plain_content, texts_of_turn
from ray_eval.corpus.segments import Segment, TurnPart

_LONGEST_MARKER = 100
_PLACEHOLDER = "\ue000turn\ue001"
_QUESTION = {"role": "user", "content": "\ue000question\ue001"}
_ANSWER = {"role": "assistant", "content": _PLACEHOLDER}


class _Span(NamedTuple):
    start: int
    end: int
    part: TurnPart


class _Conventions(NamedTuple):
    """How a template opens and closes a turn that has only content."""

    has_generation_prompt: bool
    ending: str
    """What ends a turn that another follows."""
    last_ending: str
    trailer: str
    """What follows the last turn's ending, such as a line end, once the assistant has stopped."""


class ChatCutter:
    """Cuts chats into the prompts and the parts of the assistant's turns."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._template = template
        self._added_tokens = added_tokens
        self._conventions: dict[str, _Conventions] = {}

    def segments(self, chat: Chat) -> list[Segment]:
        try:
            return _RenderedChat(self._template.fitted(chat), self._template, self).segments()
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"{chat.place}: the model's chat template cannot render this ({summarize(error)}). "
                "Fix the chat, or leave it out with --exclude-ids."
            ) from None

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """Matches a token that was added to the vocabulary, such as `<|im_end|>`."""
        markers = sorted(filter(str.strip, self._added_tokens), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def conventions(self, chat: Chat) -> _Conventions:
        # With tools the model may have another template, but which tools does not matter.
        key = repr(chat.variables | {"tools": bool(chat.tools)})
        if key not in self._conventions:
            self._conventions[key] = self._find_conventions(chat.variables)
        return self._conventions[key]

    def _find_conventions(self, variables: dict[str, Any]) -> _Conventions:
        render = partial(self._template.render, variables=variables)
        prompt = render([_QUESTION], add_generation_prompt=True)
        after_last = render([_QUESTION, _ANSWER]).rpartition(_PLACEHOLDER)[2]
        last_ending = self._through_marker(after_last) or after_last

        # Some templates end a turn only once another follows, or with that one's opening marker.
        between = ""
        with contextlib.suppress(Exception):  # Others allow no second question.
            after = render([_QUESTION, _ANSWER, _QUESTION]).rpartition(_PLACEHOLDER)[2]
            between = after.partition(_QUESTION["content"])[0]
        ending = self._through_marker(between) or last_ending
        if last_ending.startswith(ending):  # An EOS may follow, to end the whole document.
            last_ending = ending
        return _Conventions(
            has_generation_prompt=prompt != render([_QUESTION]),
            ending=ending,
            last_ending=last_ending,
            trailer=after_last.removeprefix(last_ending),
        )

    def _through_marker(self, text: str) -> str:
        """Returns the text up to the end of its first marker, and of an EOS right after that."""
        first = self.marker.search(text)
        if not first:
            return ""
        eos = dict(self._template.special_tokens).get("eos_token", "")
        has_eos = first[0] != eos and text.startswith(eos, first.end())
        return text[: first.end()] + (eos if has_eos else "")


class _RenderedChat:
    def __init__(self, chat: Chat, template: ChatTemplate, cutter: ChatCutter) -> None:
        self._chat = chat
        self._messages = chat.messages
        self._template = template
        self._text = self._render(chat.messages)
        self._text.encode()  # This refuses half a character in any of the chat's fields.
        self._marker = cutter.marker
        self._conventions = cutter.conventions(chat)

    def segments(self) -> list[Segment]:
        segments = []
        done = 0
        for number, message in enumerate(self._messages):
            if not self._chat.scored[number]:
                continue
            texts = texts_of_turn(message)
            if not texts and not message.get("tool_calls"):
                continue
            start, spans = self._find_turn(number, texts, done)
            segments.append(Segment(self._text[done:start], TurnPart.PROMPT))
            done = start
            for span in spans:
                segments.append(Segment(self._text[done : span.start], TurnPart.MARKUP))
                segments.append(Segment(self._text[span.start : span.end], span.part))
                done = span.end
            if spans[-1].end > len(self._text):  # The template leaves the last turn open.
                segments[-1] = Segment(self._conventions.ending, TurnPart.END_OF_TURN)
        segments.append(Segment(self._text[done:], TurnPart.PROMPT))
        return [segment for segment in segments if segment.text]

    def _find_turn(
        self, number: int, texts: list[TurnText], earliest: int
    ) -> tuple[int, list[_Span]]:
        """Returns where the assistant begins to emit a turn, and the turn's parts in order."""
        spans = sorted(filter(None, (self._find_text(number, text) for text in texts)))
        if spans and spans[0].start < earliest:
            raise InputError(f"it does not hold message {number + 1} once")
        try:
            start = max(self._outside_marker(self._find_start(number)), earliest)
        except TemplateError:  # Some refuse a prompt that has no question yet.
            if not spans:
                raise
            start = spans[0].start
        if spans:
            start = min(start, spans[0].start)

        reply = self._find_reply(number) if spans else len(self._text)
        early = [span for span in spans if span.start < reply]
        late = spans[len(early) :]  # Gemma 4 has a turn's text after its tools' replies.
        calls = self._find_calls(number, start, early, has_late_text=bool(late))
        if not calls:
            return start, [*spans, self._find_ending(number, spans[-1] if spans else None, start)]
        found = sorted([*early, *calls])
        if late:
            replies = _Span(found[-1].end, late[0].start, TurnPart.PROMPT)
            found += [replies, *late, self._find_ending(number, late[-1], start)]
        return start, found

    def _find_reply(self, number: int) -> int:
        """Returns where the reply to a turn's calls is, or else the end of the text."""
        messages = list(self._messages)
        if not messages[number].get("tool_calls") or number + 1 == len(messages):
            return len(self._text)
        messages[number + 1] = messages[number + 1] | {"content": _PLACEHOLDER}
        return _common_prefix_length(self._render(messages), self._text)

    def _outside_marker(self, place: int) -> int:
        """Two markers may begin alike, so a place where texts part may be inside one."""
        nearby = self._marker.finditer(self._text, max(place - _LONGEST_MARKER, 0))
        return next((min(found.start(), place) for found in nearby if found.end() > place), place)

    def _find_text(self, number: int, text: TurnText) -> _Span | None:
        """Returns the span that changes with one of a turn's texts, unless that is dropped."""
        messages = list(self._messages)
        messages[number] = text.replaced_in(messages[number], _PLACEHOLDER)
        before, placeholder, after = self._render(messages).partition(_PLACEHOLDER)
        # Templates drop the reasoning of earlier turns, and the content beside a tool call.
        may_be_dropped = text.part == TurnPart.REASONING or messages[number].get("tool_calls")
        if may_be_dropped and not placeholder:
            return None
        if not placeholder or _PLACEHOLDER in after:
            raise InputError(f"it does not hold message {number + 1} once")
        start = _common_prefix_length(before, self._text)
        return _Span(start, self._start_of_suffix(after, start), text.part)

    def _find_start(self, number: int) -> int:
        """Returns where the prompt for a turn ends."""
        prompt = self._prompt(self._messages[:number])
        shared = _common_prefix_length(prompt, self._text)
        if shared == len(prompt) or number == 0:
            return shared
        # Earlier messages are rendered otherwise once this one follows, so go by the last of them.
        messages = list(self._messages)
        messages[number - 1] = messages[number - 1] | {"content": _QUESTION["content"]}
        header = self._prompt(messages[:number]).partition(_QUESTION["content"])[2]
        _, placeholder, after = self._render(messages).partition(_QUESTION["content"])
        if not placeholder:
            return shared
        previous_end = self._start_of_suffix(after, 0)
        return previous_end + _common_prefix_length(header, self._text[previous_end:])

    def _prompt(self, messages: list[Message]) -> str:
        if messages and self._conventions.has_generation_prompt:
            return self._template.render(messages, self._chat.variables, add_generation_prompt=True)
        return self._render([*messages, _ANSWER]).partition(_PLACEHOLDER)[0]

    def _find_calls(
        self, number: int, start: int, texts: list[_Span], has_late_text: bool
    ) -> list[_Span]:
        """Returns a turn's tool calls and the ending after them, if the template renders any."""
        message = self._messages[number]
        before, after = self._messages[:number], self._messages[number + 1 :]
        for call in reversed(
            range(len(message.get("tool_calls", ())))
        ):  # Some show only the first.
            renamed = _renamed(message, call)
            name = _common_prefix_length(self._render([*before, renamed, *after]), self._text)
            if name < len(self._text):
                break
        else:
            return []
        if has_late_text:
            message, renamed = message | {"content": ""}, renamed | {"content": ""}

        # A chat that stops at this turn shows how far the turn goes on after the last call's name.
        alone, ending = self._up_to_ending([*before, message])
        after_name = alone[_common_prefix_length(self._render([*before, renamed]), alone) :]
        end = name + _common_prefix_length(after_name, self._text[name:])
        end = max([end, *(text.end for text in texts)])

        without = {key: value for key, value in message.items() if key != "tool_calls"}
        without["content"] = plain_content(message) + _PLACEHOLDER  # Some refuse an empty turn.
        plain = self._render([*before, without])
        added = alone[_common_prefix_length(plain, alone) :]
        earliest = max([start, *(text.end for text in texts if text.end <= name)])
        first = end - _common_suffix_length(added, self._text[earliest:end])
        last = min([end, *(text.start for text in texts if text.start > name)])

        marker = self._marker.match(self._text, end)  # such as the one that opens the tool's reply
        endings = [ending, self._conventions.ending, marker[0] if marker else ""]
        return [_Span(min(first, name), last, TurnPart.TOOL_CALL), self._ending_at(end, endings)]

    def _up_to_ending(self, messages: list[Message]) -> tuple[str, str]:
        """Renders a chat that ends with the assistant's turn, and splits that turn's ending off."""
        text = self._render(messages).removesuffix(self._conventions.trailer)
        ending = self._conventions.last_ending
        if not text.endswith(ending):  # such as Llama's <|eom_id|>, after a tool call
            markers = self._marker.findall(text)
            ending = markers[-1] if markers and text.endswith(markers[-1]) else ""
        return text.removesuffix(ending), ending

    def _find_ending(self, number: int, last: _Span | None, turn_start: int) -> _Span:
        """Returns the ending of a turn without tool calls. It may reach beyond the text."""
        usual = self._conventions.ending
        endings = [usual, self._conventions.last_ending]
        start = last.end if last else turn_start
        if not last or last.part == TurnPart.REASONING:  # Markup may come first.
            found = [self._text.find(ending, start) for ending in endings if ending]
            start = min((place for place in found if place >= 0), default=start)
        if usual.startswith(self._text[start:]):
            return _Span(start, start + len(usual), TurnPart.END_OF_TURN)
        ending = self._ending_at(start, endings)
        if ending.start < ending.end:
            return ending
        # The template writes more of the turn, such as a field that only it knows.
        end = _common_prefix_length(self._render(self._messages[: number + 1]), self._text)
        return self._ending_at(max(self._text.find(usual, start, end + len(usual)), start), endings)

    def _ending_at(self, start: int, endings: list[str]) -> _Span:
        sizes = [len(ending) for ending in endings if self._text.startswith(ending, start)]
        return _Span(start, start + max(sizes, default=0), TurnPart.END_OF_TURN)

    def _start_of_suffix(self, suffix: str, earliest: int) -> int:
        """Returns where the text, from `earliest` on, ends as `suffix` does."""
        return len(self._text) - _common_suffix_length(suffix, self._text[earliest:])

    def _render(self, messages: list[Message]) -> str:
        return self._template.render(messages, self._chat.variables)


def _renamed(message: Message, number: int) -> Message:
    """Returns a message with a placeholder for the name of one of its calls."""
    calls = list(message["tool_calls"])
    (calls[number],) = with_functions([calls[number]], lambda call: call | {"name": _PLACEHOLDER})
    return message | {"tool_calls": calls}


def _common_suffix_length(part: str, text: str) -> int:
    return len(part) if text.endswith(part) else _common_prefix_length(part[::-1], text[::-1])


def _common_prefix_length(part: str, text: str) -> int:
    if text.startswith(part):  # This is the usual case, and far quicker.
        return len(part)
    return len(os.path.commonprefix([part, text]))  # noqa: RUF071 (these are not paths)
