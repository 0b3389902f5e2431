"""Divides an evaluation's windows into shards, which depend on the work alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ray_eval.corpus.encoded import bounds_of
from ray_eval.corpus.task_tokens import tokens_of_wrong_choices
from ray_eval.corpus.tokens import Outline, TokenizedCorpus
from ray_eval.spec.windows import Ints, Mask, Windowing, Windows

SHARD_SECONDS = 10
MAX_SHARD_TOKENS = 2**20
SERVER_WINDOWS = 16
FLOPS = {"cpu": 1e11, "gpu": 2e14}
"""The nominal rates of a few cores, and of one data-centre GPU."""


class Shard(NamedTuple):
    """Windows `[start, stop)` of those that belong to a part."""

    part: int
    start: int
    stop: int
    fed: int
    """The number of tokens in its windows, with their context and all choices of a question."""
    targets: int

    @property
    def name(self) -> str:
        return f"{self.part:06}-{self.start:09}-{self.stop:09}.parquet"


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    sequences: int
    full_sequences: int
    """The number of sequences that are long enough to fill a window."""

    @property
    def windows(self) -> int:
        return sum(shard.stop - shard.start for shard in self.shards)

    @property
    def targets(self) -> int:
        return sum(shard.targets for shard in self.shards)


def shard_tokens(flops_per_token: int, device: str) -> int:
    """Returns how many tokens to feed in one shard, so that losing a shard loses seconds."""
    return int(np.clip(SHARD_SECONDS * FLOPS[device] / flops_per_token, 1, MAX_SHARD_TOKENS))


def shard_tokens_of_server(windowing: Windowing) -> int:
    """Nothing is known of its speed, so a shard holds just enough to keep its requests going."""
    return SERVER_WINDOWS * max(windowing.size, 1024)


def windows_of(
    corpus: TokenizedCorpus, part: int, outline: Outline, windowing: Windowing
) -> Windows:
    """Returns the windows that belong to a part, with their places in the whole corpus."""
    start, end = corpus.token_starts[part : part + 2].tolist()
    if _is_one_sequence(windowing):  # A window may then reach into the next part.
        numbers = range(math.ceil(start / windowing.step), math.ceil(end / windowing.step))
        return windowing.cut(np.array([corpus.tokens]), corpus.specials, numbers)
    windows = windowing.cut(outline.lengths, corpus.specials)
    if outline.scored is not None:
        windows = windows.scoring_only(outline.scored)
    return windows.moved(start)


def tokens_fed(windows: Windows, outline: Outline, windowing: Windowing) -> Ints:
    """Returns the tokens that each of a part's windows feeds, with all of a question's choices."""
    if outline.questions is None:
        return windows.lengths
    # A question has exactly one window, which holds its right answer.
    return windows.lengths + tokens_of_wrong_choices(outline.questions, windowing.size)


def are_full(lengths: Ints, corpus: TokenizedCorpus, windowing: Windowing) -> Mask:
    """Says which sequences of these lengths fill a window."""
    prefix_length = 0 if windowing.prefix(corpus.specials) is None else 1
    return lengths + prefix_length >= windowing.context


def plan_parts(
    corpus: TokenizedCorpus, parts: Iterable[tuple[int, Outline]], windowing: Windowing, size: int
) -> Plan:
    """Divides some parts into shards that each feed about `size` tokens."""
    plans = []
    windows_left = windowing.max_windows
    for part, outline in parts:
        windows = windows_of(corpus, part, outline, windowing)
        fed = tokens_fed(windows, outline, windowing)[:windows_left]
        shards = _divide(part, fed, windows.targets[:windows_left], size)
        lengths = np.array([corpus.tokens]) if _is_one_sequence(windowing) else outline.lengths
        plans.append(Plan(shards, len(lengths), int(are_full(lengths, corpus, windowing).sum())))
        if windows_left is not None:
            windows_left -= len(fed)
            if windows_left == 0:
                break
    return merge(plans)


def merge(plans: list[Plan]) -> Plan:
    return Plan(
        shards=[shard for plan in plans for shard in plan.shards],
        sequences=sum(plan.sequences for plan in plans),
        full_sequences=sum(plan.full_sequences for plan in plans),
    )


def _divide(part: int, fed: Ints, targets: Ints, size: int) -> list[Shard]:
    """Starts a shard at each window with which the tokens fed so far pass a multiple of `size`."""
    fed_before = bounds_of(fed)[:-1]
    _, starts = np.unique(fed_before // size, return_index=True)
    stops = np.append(starts, len(fed))[1:]
    columns = [starts, stops, np.add.reduceat(fed, starts), np.add.reduceat(targets, starts)]
    return [Shard(part, *row) for row in np.column_stack(columns).tolist()]


def _is_one_sequence(windowing: Windowing) -> bool:
    return windowing.rule.reading.join == "eos"
