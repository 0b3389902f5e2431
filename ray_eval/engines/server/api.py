"""What a server is asked, in the words of OpenAI's API and vLLM's additions to it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from ray_eval.engines.served import Refused, Server, ServerError
from ray_eval.engines.server.connection import Connection
from ray_eval.engines.server.entries import Entry, checked, entries_in, left_out

P = ParamSpec("P")
T = TypeVar("T")

Ids = Sequence[int]
Json = dict[str, Any]

TOPS = 5  # the most that OpenAI's API allows

# A server's own defaults may cut or reshape the distribution, so each is set to do nothing.
NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_EXTENSIONS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "add_special_tokens": False,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


def reads_answer(function: Callable[P, T]) -> Callable[P, T]:
    """Words the errors of a function that looks into JSON which it cannot trust."""

    @functools.wraps(function)
    def reading(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ServerError(
                "the server's answer does not have the form of OpenAI's API. Check the URL."
            ) from None

    return reading


class Api:
    def __init__(self, server: Server, connection: Connection) -> None:
        self.server = server
        self.connection = connection

    def complete(self, prompt: Ids | str, **keys: Any) -> Json:
        body = NEUTRAL | (_EXTENSIONS if self.server.takes_extensions else {})
        answer: Json = self._post("completions", body | {"prompt": prompt, "max_tokens": 1} | keys)
        return answer

    @reads_answer
    def score(self, ids: Ids, places: Sequence[int] | None = None) -> list[Entry]:
        """Returns the entries of the tokens in these places, or of all but the first."""
        if len(ids) != self.server.limit:
            entries = self._echo(ids)
        else:
            # There is no room to generate, so the last token is asked for in the generated place.
            # Greedy decoding puts the likeliest token beside it.
            entries = self._echo(ids[:-1], logprob_token_ids=ids[-1:], temperature=0)
            entries[-1] = Entry(ids[-1], entries[-1].tops[ids[-1]], entries[-1].tops)
        return [checked(entries[place]) for place in places or range(1, len(ids))]

    @reads_answer
    def text_of(self, ids: Ids) -> str | None:
        """Returns what it takes these ids to mean, or None if it does not say."""
        if not self.server.scores_prompts:
            return None
        # vLLM leaves the text out of an answer that has ids.
        keys = {"return_token_ids": False} if self.server.takes_extensions else {}
        answer = self.complete(ids, echo=True, **keys)
        check_prompt(ids, answer)
        return str(answer["choices"][0]["text"])

    @reads_answer
    def generate(self, prompt: Ids, length: int, seed: int) -> list[Entry]:
        """Draws from the whole distribution, and returns an entry with an id for every token."""
        answer = self.complete(prompt, max_tokens=length, logprobs=TOPS, seed=seed)
        check_prompt(prompt, answer)
        choice = answer["choices"][0]
        entries = entries_in(choice)
        ids = choice.get("token_ids") or [entry.token for entry in entries]
        generated = (answer.get("usage") or {}).get("completion_tokens", len(ids))
        if generated and not entries:
            raise Refused("the server returns no log-probs of what it generates.")
        if not generated == len(entries) == len(ids):
            raise left_out()
        if not all(isinstance(token, int) for token in ids):
            raise Refused("the server does not say which ids it generated.")
        return [checked(one._replace(token=token)) for one, token in zip(entries, ids, strict=True)]

    @reads_answer
    def tops_after(self, prompt: Ids) -> Mapping[int | str, float]:
        """Returns the likeliest next tokens, without generating where it can."""
        if self.server.scores_prompts:
            return checked(self._echo([*prompt, prompt[-1]], logprobs=TOPS)[len(prompt)]).tops
        return self.generated_tops(prompt)

    @reads_answer
    def generated_tops(self, prompt: Ids) -> Mapping[int | str, float]:
        """Returns the likeliest next tokens as `generate` would, or none if it gives none."""
        entries = entries_in(self.complete(prompt, logprobs=TOPS)["choices"][0])
        return checked(entries[0]).tops if entries else {}

    @reads_answer
    def tokenize(self, text: str) -> list[int] | None:
        """Returns None if the server does not say."""
        try:
            return _ids(self.complete(text)["choices"][0].get("prompt_token_ids"))
        except Refused:
            return None

    @reads_answer
    def render(self, chat: Json) -> list[int] | None:
        """Returns the ids with which it would prompt its model, or None if it does not say."""
        if not self.server.takes_extensions:
            return None
        answer = self._post("chat/completions", chat | {"max_tokens": 1, "return_token_ids": True})
        return _ids(answer.get("prompt_token_ids"))

    def concurrency(self, longest: int) -> int:
        """Returns how many requests of so many tokens may be under way at once."""
        return self.server.address.concurrency

    def _echo(self, prompt: Ids, **keys: Any) -> list[Entry]:
        """Returns the prompt's entries, and then the generated token's."""
        answer = self.complete(prompt, **{"echo": True, "logprobs": 1} | keys)
        check_prompt(prompt, answer)
        entries = entries_in(answer["choices"][0])
        generated = (answer.get("usage") or {}).get("completion_tokens", 1)
        if len(entries) > len(prompt) + generated:
            raise altered(len(prompt), len(entries) - generated)
        if len(entries) < len(prompt) + generated:
            raise left_out()
        for given, entry in zip(prompt, entries, strict=False):
            if isinstance(entry.token, int) and entry.token != given:
                raise altered(len(prompt), len(prompt))
        return entries

    def _post(self, path: str, body: Json) -> Any:
        model = self.server.address.model
        return self.connection.post(path, body | {"model": model} if model else body)


def check_prompt(prompt: Ids, answer: Json) -> None:
    ids = answer["choices"][0].get("prompt_token_ids")
    count = (answer.get("usage") or {}).get("prompt_tokens", len(ids or prompt))
    if count != len(prompt) or (ids is not None and ids != list(prompt)):
        raise altered(len(prompt), len(ids) if ids is not None else count)


def altered(given: int, taken: int) -> ServerError:
    if taken < given:
        return ServerError(
            f"the server cuts a prompt of {given:,} tokens to {taken:,}. Use a shorter --context, "
            "or have it stop truncating."
        )
    what = (
        f"pads a prompt of {given:,} tokens to {taken:,}" if taken > given else "changes a prompt"
    )
    return ServerError(f"the server {what}. Have it take token ids as they are.")


def _ids(given: Sequence[Any] | None) -> list[int] | None:
    return None if given is None else [int(token) for token in given]
