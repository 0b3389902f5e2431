"""Reads one message of a chat into Transformers' layout, and finds the texts in it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.cells import unpacked
from ray_eval.corpus.field_names import fold
from ray_eval.corpus.segments import TurnPart

Message = dict[str, Any]
Keys = tuple[str | int, ...]
"""The keys and indexes that lead from a message to one of its texts."""

TOOL_ROLES = ("tool", "function", "ipython")
ROLES = ("assistant", "developer", "system", "user", *TOOL_ROLES)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_AS_TEXT = "calls_as_text"
"""The key under which a message keeps the text that its tool calls were read from."""

SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_LIKE_CONTENT = re.compile("contents?|value|text|parts|message|msg|body|response|answer|output")
_METADATA = re.compile(r"role|from|name|model|type|status|time\w*|date|(\w+_)?(id|at|reason)")
_EMPTY: tuple[object, ...] = (None, "", [])
_SAID = ("tool_calls", "function_call", *REASONING_FIELDS)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPE = re.compile("image|audio|video")
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
_REFUSED = {
    "audio": "Remove that message.",
    **dict.fromkeys(["train_detail", "training_detail"], "Give whole turns a weight of 0 or 1."),
}
_THINK_OPEN = re.compile(r"\s*<think>")
_THINK_CLOSE = "</think>"


class TurnText(NamedTuple):
    """The characters `[start, end)` of one of a message's texts."""

    path: Keys
    whole: str
    start: int
    end: int
    part: TurnPart

    @property
    def text(self) -> str:
        return self.whole[self.start : self.end]

    def replaced_in(self, message: Message, text: str) -> Message:
        return with_text(
            message, self.path, self.whole[: self.start] + text + self.whole[self.end :]
        )


def is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def read_message(given: Message) -> Message:
    # OpenAI's client writes every key, and templates ask which keys there are.
    message = {key: value for key, value in given.items() if value is not None or key == "content"}
    speaker = message.get("role") or message.pop("from")
    message["role"] = SPEAKERS.get(speaker, speaker)
    if "value" in message and message.get("content") in _EMPTY:
        message["content"] = message.pop("value")
    if message.get("refusal") and message.get("content") in _EMPTY:
        message["content"] = message.pop("refusal")
    for key, cure in _REFUSED.items():
        if key in message:
            raise InputError(f"a message has {key!r}, which cannot be honoured. {cure}")
    if not message.get("content"):
        _check_no_other_text(message)
    if "content" in message:
        message["content"] = _read_content(message["content"], message["role"])

    if speaker == "function_call":
        return _with_calls_from_text(message)
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = [as_function(unpacked(message.pop("function_call")))]
    if "tool_calls" in message:
        message["tool_calls"] = read_functions(message["tool_calls"], "tool_calls")
    return message


def is_scored(message: Message) -> bool:
    """Trainers mark a turn that is only context with a weight of 0, or with `train: false`."""
    if message["role"] != "assistant":
        return False
    weights = {key: message[key] for key in _WEIGHTS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1, "0", "1"):
            raise InputError(
                f"a turn's {key!r} is {weight!r}, and every scored token counts once. Give 0 or 1."
            )
    return not message.get("masked") and all(weight in (1, "1") for weight in weights.values())


def read_functions(value: Any, field: str) -> list[dict[str, Any]]:
    """Reads a list of tools or of calls."""
    records = unpacked(value) or []
    if not isinstance(records, list) or not all(isinstance(one, dict) for one in records):
        raise InputError(f"{field!r} is not a list of records, or the JSON of one. Fix it.")
    return records


def as_function(bare: Any) -> dict[str, Any]:
    return {"type": "function", "function": bare}


def content_texts(message: Message) -> Iterator[tuple[Keys, str]]:
    content = message.get("content")
    if isinstance(content, str):
        yield ("content",), content
    elif has_parts(message):
        for number, part in enumerate(message["content"]):
            yield ("content", number, part["type"]), part[part["type"]]


def has_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def has_data(message: Message) -> bool:
    """Says whether its content is a tool's result that is not text, such as a record."""
    return not (isinstance(message.get("content"), str | None) or has_parts(message))


def plain_content(message: Message) -> str:
    if has_data(message):
        return json.dumps(message["content"], ensure_ascii=False, default=str)
    return "".join(text for _, text in content_texts(message))


def texts_of_turn(message: Message) -> list[TurnText]:
    """Returns a turn's reasoning and content, which are the same whichever way they were given."""
    texts = [
        _reasoning((field,), message[field], 0, len(message[field]))
        for field in REASONING_FIELDS
        if isinstance(message.get(field), str)
    ]
    is_call = CALLS_AS_TEXT in message and not message.get("tool_calls")
    part = TurnPart.TOOL_CALL if is_call else TurnPart.CONTENT
    for path, whole in content_texts(message):
        if path[-1] == "thinking":
            texts.append(_reasoning(path, whole, 0, len(whole)))
            continue
        start = 0
        closing = whole.find(_THINK_CLOSE)
        if closing >= 0:
            opening = _THINK_OPEN.match(whole)  # Some models have it in their prompt instead.
            texts.append(_reasoning(path, whole, opening.end() if opening else 0, closing))
            start = len(whole) - len(whole[closing + len(_THINK_CLOSE) :].lstrip())
        texts.append(TurnText(path, whole, start, len(whole), part))
    return [text for text in texts if text.start < text.end]


def with_text(message: Message, path: Keys, text: str) -> Message:
    def within(value: Any, steps: Keys) -> Any:
        if not steps:
            return text
        copy = value.copy()
        copy[steps[0]] = within(value[steps[0]], steps[1:])
        return copy

    return dict(within(message, path))


def _reasoning(path: Keys, whole: str, start: int, end: int) -> TurnText:
    """Returns reasoning without the spaces round it, which belong to its markup."""
    text = whole[start:end]
    first = end - len(text.lstrip())
    return TurnText(path, whole, first, first + len(text.strip()), TurnPart.REASONING)


def _check_no_other_text(message: Message) -> None:
    """Refuses a text under a key that no template reads, which would leave the turn empty."""
    # Logs give an empty turn as "", with any metadata beside it.
    says_nothing = message.get("content") is None and not any(map(message.get, _SAID))
    for key, value in message.items():
        is_text = isinstance(value, str) and not (key in _WEIGHTS or _METADATA.fullmatch(fold(key)))
        if value and ((says_nothing and is_text) or _LIKE_CONTENT.fullmatch(fold(key))):
            raise InputError(
                f"a message has {key!r}, and no 'content'. Rename it if it is the message's text, "
                "and remove it if not."
            )


def _read_content(content: Any, role: str) -> Any:
    if isinstance(content, str | None):
        return content
    is_list = isinstance(content, list)
    if role not in ("assistant", "user") and not (is_list and any(map(_is_typed, content))):
        return content  # A tool's result may be any JSON.
    if not is_list:
        raise InputError(
            f"the content of a message is {fields.describe_type(content)}. Write it as text."
        )
    return [_read_part(part) for part in content] or ""


def _read_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else fields.describe_type(part)
    if kind in _TEXT_TYPES:
        text = part.get("text") or part.get("value") or part.get("refusal") or ""
        part = {"type": "text", "text": text}
    if not _is_part(part):
        raise InputError(f"a message has a part that is not text ({kind}). Remove that part.")
    return {"type": part["type"], part["type"]: part[part["type"]]}


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind in ("text", "thinking") and isinstance(part.get(kind), str)


def _is_typed(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return kind in _TEXT_TYPES or bool(_MEDIA_TYPE.search(str(kind)))


def _with_calls_from_text(message: Message) -> Message:
    """Reads ShareGPT's `function_call`: one call or a list, as JSON after any reasoning."""
    text = plain_content(message)
    thought, closing, rest = text.rpartition(_THINK_CLOSE)
    found = unpacked(rest)
    calls = found if isinstance(found, list) else [found]
    message = message | {CALLS_AS_TEXT: text}
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        return message
    return message | {"content": thought + closing, "tool_calls": list(map(as_function, calls))}
