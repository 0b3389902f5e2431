"""llama-server's own API. Its OpenAI-compatible one hides the tokens that are not whole UTF-8."""

from collections.abc import Mapping
from typing import Any

from ray_eval.engines.server.api import NEUTRAL, TOPS, Api, Ids, Json, altered, reads_answer
from ray_eval.engines.server.entries import Entry, checked, entries_from, left_out

_ONLY_TEMPERATURE = {"samplers": ["temperature"], "dynatemp_range": 0, "mirostat": 0}
# Its usual parser of the output answers with status 500 if the text is not UTF-8. This takes all.
_NO_PARSER = {"chat_parser": '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'}
_PROBED = 20
_SEARCHES = (64, 4096, 2**20)  # how many of the likeliest tokens are asked for, in turn


class LlamaCppApi(Api):
    def complete(self, prompt: Ids | str, **keys: Any) -> Json:
        return super().complete(prompt, **_NO_PARSER | keys)

    @reads_answer
    def generate(self, prompt: Ids, length: int, seed: int) -> list[Entry]:
        answer = self._complete(prompt, n_predict=length, n_probs=TOPS, seed=seed)
        ids = [int(token) for token in answer["tokens"]]
        if len(ids) != answer["tokens_predicted"]:
            raise left_out()
        found = _placed(entries_from(answer.get("completion_probabilities")), ids)
        return [
            checked(found.get(place) or self._entry_of(token, [*prompt, *ids[:place]]))
            for place, token in enumerate(ids)
        ]

    @reads_answer
    def tops_after(self, prompt: Ids) -> Mapping[int | str, float]:
        return checked(self._next(prompt, _PROBED, cache_prompt=False)).tops

    @reads_answer
    def generated_tops(self, prompt: Ids) -> Mapping[int | str, float]:
        return self.generate(prompt, 1, seed=0)[0].tops

    @reads_answer
    def tokenize(self, text: str, **keys: Any) -> list[int]:
        return [int(one) for one in self._post("../tokenize", {"content": text} | keys)["tokens"]]

    @reads_answer
    def text_of(self, ids: Ids) -> str:
        return str(self._post("../detokenize", {"tokens": ids})["content"])

    @reads_answer
    def render(self, chat: Json) -> list[int] | None:
        return self.tokenize(self._post("../apply-template", chat)["prompt"], add_special=True)

    def concurrency(self, longest: int) -> int:
        """By default its slots share one context, and all their requests fail if that overflows."""
        fitting = self.server.limit // longest if self.server.limit else 1
        return max(min(super().concurrency(longest), fitting), 1)

    def _entry_of(self, token: int, prompt: Ids) -> Entry:
        """Asks again for an entry that was left out. Dropping the token would bias the estimate."""
        for count in _SEARCHES:
            tops = self._next(prompt, count).tops
            if token in tops:
                return Entry(token, tops[token], dict(list(tops.items())[:TOPS]))
        raise left_out()

    def _next(self, prompt: Ids, count: int, **keys: Any) -> Entry:
        """Forces a token of whole characters, so that there is an entry. Its values stay raw."""
        forced = [[self.server.probe_ids[-1], 1000]]
        answer = self._complete(prompt, n_predict=1, n_probs=count, logit_bias=forced, **keys)
        return entries_from(answer["completion_probabilities"])[0]

    def _complete(self, prompt: Ids, **keys: Any) -> Json:
        asked: Json = {"prompt": prompt, "return_tokens": True, "post_sampling_probs": False}
        asked |= NEUTRAL | _ONLY_TEMPERATURE | _NO_PARSER
        answer: Json = self._post("../completion", asked | keys)
        if answer["tokens_evaluated"] != len(prompt):
            raise altered(len(prompt), answer["tokens_evaluated"])
        return answer


def _placed(entries: list[Entry], ids: list[int]) -> dict[int, Entry]:
    """Returns the entries by their token's place, without those that could have two places."""

    def earliest(tokens: list[int | str], places: range) -> list[int | None]:
        rest = iter(places)
        return [next((place for place in rest if ids[place] == one), None) for one in tokens]

    tokens = [entry.token for entry in entries]
    first = earliest(tokens, range(len(ids)))
    last = earliest(tokens[::-1], range(len(ids))[::-1])[::-1]
    if None in first:
        raise left_out()
    both = zip(first, last, entries, strict=True)
    return {a: entry for a, b, entry in both if a is not None and a == b}
