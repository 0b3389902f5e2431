"""Has a server continue prompts from the corpus, at places that are drawn at random."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from ray_eval.corpus.shards import SERVER_WINDOWS, shard_tokens_of_server
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.served import ServerError
from ray_eval.stats.sampled_kld import is_beyond_chance
from ray_eval.steps.context import Context
from ray_eval.steps.cutting import plans_of
from ray_eval.steps.pairs import Pair
from ray_eval.store.shard_reader import ShardReader

if TYPE_CHECKING:
    from ray_eval.engines.server.engine import Client

LENGTH = 64
_LEAST_MEAN_LENGTH = 8  # A model that ends every answer at once must not get a prompt a token.


class _Prompt(NamedTuple):
    number: int
    document: int
    document_id: str
    domain: str | None
    ids: list[int]
    length: int
    """The most tokens that may follow."""


def continuations(
    pair: Pair, corpus: TokenizedCorpus, client: "Client", context: Context
) -> pl.DataFrame:
    """Returns a row for each prompt, with its `ids` and the lists `token_id` and `nll` after it.

    They are not kept for a later job, since no probe shows that its decoding is still the same.
    """
    assert context.job.gate
    budget = context.job.gate.max_generated_tokens
    seed = pair.candidate.seed
    prompts = itertools.islice(
        _prompts(pair, corpus, seed, context), -(-budget // _LEAST_MEAN_LENGTH)
    )
    progress = context.progress
    progress.begin(budget, 0, "Generating")
    progress.start_clock()
    groups: list[pl.DataFrame] = []
    left = budget
    while group := _within(left, prompts):
        groups.append(_ask(client, group, seed))
        generated = int(groups[-1]["nll"].list.len().sum())
        left -= generated
        progress.advance(generated)
        progress.tick()
        if len(groups).bit_count() == 1:  # which ends a bad sample early, and costs little
            _check_draws(pl.concat(groups))
    progress.summarize()
    if left == budget:
        raise ServerError("the server generates nothing. Check its log.")
    _check_draws(pl.concat(groups))
    return pl.concat(groups).filter(pl.col("nll").list.len() > 0)


def _prompts(pair: Pair, corpus: TokenizedCorpus, seed: int, context: Context) -> Iterator[_Prompt]:
    """Yields the text before scored tokens, which are drawn with replacement."""
    windowing = pair.candidate.windowing
    (plan,) = plans_of([(corpus, windowing, shard_tokens_of_server(windowing))], context)
    reader = ShardReader(context.store)
    ends = np.cumsum([shard.targets for shard in plan.shards])
    draw = np.random.default_rng(seed)
    for number in itertools.count():
        shard = plan.shards[ends.searchsorted(draw.integers(ends[-1]), "right")]
        cut, tokens, windows = reader.read(corpus, windowing, shard)
        row = draw.choice(len(windows), p=cut.targets / shard.targets)
        ids, is_target = windows[row]
        place = int(draw.choice(np.flatnonzero(is_target)))
        of_document = tokens.document_at(cut.end[row : row + 1] - len(ids) + place)
        document = tokens.documents.take(of_document).to_pylist()[0]
        yield _Prompt(
            number=number,
            document=document["document"],
            document_id=document["document_id"],
            domain=document["domain"],
            ids=ids[:place].tolist(),
            length=min(LENGTH, windowing.size - place),
        )


def _within(budget: int, prompts: Iterator[_Prompt]) -> list[_Prompt]:
    """Takes the next group, which cannot generate more than the budget."""
    group: list[_Prompt] = []
    while budget and len(group) < SERVER_WINDOWS and (prompt := next(prompts, None)):
        group.append(prompt._replace(length=min(prompt.length, budget)))
        budget -= group[-1].length
    return group


def _ask(client: "Client", prompts: list[_Prompt], seed: int) -> pl.DataFrame:
    def ask(prompt: _Prompt) -> dict[str, object]:
        # Without a seed of its own, each request might get the one that the server started with.
        own_seed = int(np.random.default_rng([seed, prompt.number]).integers(2**31))
        entries = client.api.generate(prompt.ids, prompt.length, own_seed)[: prompt.length]
        return prompt._asdict() | {
            "token_id": [entry.token for entry in entries],
            "nll": [-entry.logprob for entry in entries],
            "tops": [sorted(entry.tops.values(), reverse=True) for entry in entries],
        }

    rows = client.map(ask, prompts, max(len(prompt.ids) + prompt.length for prompt in prompts))
    lists = {"token_id": pl.List(pl.Int64), "nll": pl.List(pl.Float64)}
    types = lists | {"tops": pl.List(pl.List(pl.Float64)), "domain": pl.String()}
    return pl.DataFrame(rows, schema_overrides=types).rename({"number": "prompt"})


def _check_draws(continued: pl.DataFrame) -> None:
    """Refuses a server that does not draw from what it reports, which would bias the estimate.

    A token is among the k likeliest as often as their probabilities say. Ties are left out.
    """
    tokens = continued.select("nll", "tops").explode("nll", "tops").drop_nulls()
    for count in 1, 4:
        last, following = (pl.col("tops").list.get(n, null_on_oob=True) for n in (count - 1, count))
        chance = pl.col("tops").list.head(count).list.eval(pl.element().exp()).list.sum()
        events = tokens.filter(last > following).select(drawn=-pl.col("nll") >= last, chance=chance)
        if is_beyond_chance(events["drawn"].to_numpy(), events["chance"].to_numpy()):
            raise ServerError(
                "the server does not draw tokens as its log-probs say, so it overrides the "
                "request's temperature of 1, or cuts the distribution with top-k, top-p or min-p. "
                "Let requests set these."
            )
