"""Reads the log-probs in a server's answer, and refuses values that cannot be log-probs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray_eval.engines.served import ServerError

UNKNOWN_ID = -1

_ID_PREFIX = "token_id:"
_FLOOR = -9999
_ROUNDING = 0.02
_LEAST_TOP = -15  # The likeliest of 3 million tokens has more.
_LOGITS = (
    "the server returns logits or other scores, and not log-probs. Start it without such a "
    "setting, as vLLM's --logprobs-mode."
)


class Entry(NamedTuple):
    """Holds one token's log-prob. A token is an id, or a text if the server names no ids."""

    token: int | str
    logprob: float
    tops: Mapping[int | str, float]
    """The log-probs of the likeliest tokens in its place."""

    @property
    def top(self) -> int:
        """Returns the likeliest token's id. Of a tie it takes the lowest, as the engines do."""
        most = max(self.tops.values(), default=None)
        best = [one for one, value in self.tops.items() if value == most and isinstance(one, int)]
        return min(best, default=UNKNOWN_ID)

    @property
    def top_logprob(self) -> float:
        return max(self.tops.values(), default=math.nan)


def entries_in(choice: Mapping[str, Any]) -> list[Entry]:
    """Reads the form of OpenAI's completions, or that of its chats, which llama.cpp uses."""
    logprobs = choice.get("logprobs") or {}
    if "content" in logprobs:
        return entries_from(logprobs["content"])
    values = logprobs.get("token_logprobs") or []
    tops = logprobs.get("top_logprobs") or [None] * len(values)
    if not len(values) == len(tops) == len(logprobs.get("tokens") or []):
        raise left_out()
    return [
        Entry(_token(token), _value(value), {_token(k): _value(v) for k, v in (own or {}).items()})
        for token, value, own in zip(logprobs.get("tokens") or [], values, tops, strict=True)
    ]


def entries_from(items: Sequence[Mapping[str, Any]] | None) -> list[Entry]:
    def token(item: Mapping[str, Any]) -> int | str:
        return int(item["id"]) if "id" in item else _token(item["token"])

    return [
        Entry(
            token(item),
            _value(item["logprob"]),
            {token(top): _value(top["logprob"]) for top in item.get("top_logprobs") or ()},
        )
        for item in items or ()
    ]


def checked(entry: Entry) -> Entry:
    if not entry.logprob > _FLOOR:
        raise ServerError(
            "the server gives a token no log-prob, or the floor of -9999 that stands for zero. "
            "Check that it returns raw log-probs, and that its model does not overflow."
        )
    values = {**entry.tops, entry.token: entry.logprob}.values()
    if max(values) > _ROUNDING or sum(map(math.exp, values)) > 1 + _ROUNDING:
        raise ServerError(_LOGITS)
    if entry.top_logprob < _LEAST_TOP:
        raise ServerError(_LOGITS)
    return entry


def left_out() -> ServerError:
    return ServerError(
        "the server leaves out some tokens' log-probs, so the rest cannot be matched with their "
        "tokens. If it is llama-server, let its own /completion through to it."
    )


def _token(name: str) -> int | str:
    number = name.removeprefix(_ID_PREFIX)
    return int(number) if number != name and number.isdecimal() else name


def _value(given: float | None) -> float:
    return _FLOOR if given is None or math.isnan(given) else float(given)
