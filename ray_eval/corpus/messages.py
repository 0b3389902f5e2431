"""A chat's messages, in the forms in which people save them."""

from typing import Any

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import fields, limits

Message = dict[str, Any]

_ROLES = ("assistant", "developer", "function", "ipython", "system", "tool", "user")
_SPEAKERS: dict[object, Message] = {
    "human": {"role": "user"},
    "gpt": {"role": "assistant"},
    "observation": {"role": "tool"},
    "function_call": {"role": "assistant", "weight": 0},  # tool calls are never scored
}


def messages_in(record: dict[str, Any], field: str) -> list[Message]:
    """Each with a `role`, and its `content` as one text."""
    given = fields.get(record, field)
    given = [] if given is None else given
    if not isinstance(given, list) or not all(isinstance(one, dict) for one in given):
        raise _not_messages(field)
    if len(given) > limits.MESSAGES:
        raise InputError(f"a chat may have {limits.MESSAGES:,} messages at most. Split it.")
    # Parquet gives each message the keys of all, and templates ask which keys there are.
    present = [{key: value for key, value in one.items() if value is not None} for one in given]
    messages = [_message(one, field) for one in present]
    is_share_gpt = present and "role" not in present[0] and messages[0]["role"] != "system"
    if is_share_gpt and isinstance(system := fields.get(record, "system", None), str) and system:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def is_scored(message: Message) -> bool:
    """Trainers mark a turn that is only context with a weight of 0, or with `train: false`."""
    marks = (message.get(key) for key in ("weight", "train", "training"))
    return message["role"] == "assistant" and not any(mark in (0, "0") for mark in marks)


def _message(given: Message, field: str) -> Message:
    if "role" not in given and isinstance(speaker := given.get("from"), str):
        rest = {key: value for key, value in given.items() if key not in ("from", "value")}
        given = rest | _SPEAKERS.get(speaker, {"role": speaker}) | {"content": given.get("value")}
    if "role" not in given:
        raise _not_messages(field)
    if given["role"] not in _ROLES:
        raise InputError(f"{given['role']!r} is not a role. {suggest(str(given['role']), _ROLES)}")
    content = given.get("content")
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str | None):
        raise _not_messages(field)
    return {"content": ""} | given | {"content": content or ""}


def _text_of(part: Any) -> str:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    text = (part.get("text") or part.get("value") or "") if is_text else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else fields.kind(part)
        raise InputError(f"a message has a part that is not text ({kind}). Remove that part.")
    return text


def _not_messages(field: str) -> InputError:
    return InputError(
        f"the field {field!r} is not a list of messages. Write each as "
        '{"role": "user", "content": "..."}.'
    )
