"""Divides an evaluation's windows into shards, which depend on the work alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ray_eval.corpus.task_tokens import tokens_of_wrong_choices
from ray_eval.corpus.tokens import Outline, TokenizedCorpus
from ray_eval.spec.windows import Ints, Windowing, Windows

SHARD_SECONDS = 10
MAX_SHARD_TOKENS = 2**20
# Nominal rates: a few cores, and one data-centre GPU.
FLOPS = {"cpu": 1e11, "gpu": 2e14}


class Shard(NamedTuple):
    """Windows `[start, stop)` of those that belong to a part."""

    part: int
    start: int
    stop: int
    fed: int
    targets: int

    @property
    def name(self) -> str:
        return f"{self.part:06}-{self.start:09}-{self.stop:09}.parquet"


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    sequences: int
    full_sequences: int
    """Those that are long enough to fill a window."""

    @property
    def windows(self) -> int:
        return sum(shard.stop - shard.start for shard in self.shards)

    @property
    def targets(self) -> int:
        return sum(shard.targets for shard in self.shards)


def shard_tokens(flops_per_token: int, device: str) -> int:
    """The tokens to feed in one shard, so that losing a shard loses seconds."""
    return int(np.clip(SHARD_SECONDS * FLOPS[device] / flops_per_token, 1, MAX_SHARD_TOKENS))


def windows_of(
    corpus: TokenizedCorpus, part: int, outline: Outline, windowing: Windowing
) -> Windows:
    """The windows that belong to a part, placed in the corpus."""
    start, end = corpus.token_starts[part : part + 2].tolist()
    if windowing.rule.reading.join == "eos":
        # One sequence runs through all the parts, and a window may reach into the next.
        numbers = range(-(-start // windowing.step), -(-end // windowing.step))
        return windowing.cut(np.array([corpus.tokens]), corpus.specials, numbers)
    windows = windowing.cut(outline.lengths, corpus.specials)
    return (windows if outline.scored is None else windows.scoring_only(outline.scored)).moved(
        start
    )


def tokens_fed(windows: Windows, outline: Outline, windowing: Windowing) -> Ints:
    """Returns the tokens that each of a part's windows feeds, with all of a question's choices."""
    if outline.questions is None:
        return windows.lengths
    # A question has exactly one window, which holds its right answer.
    return windows.lengths + tokens_of_wrong_choices(outline.questions, windowing.size)


def plan_parts(
    corpus: TokenizedCorpus, parts: Iterable[tuple[int, Outline]], windowing: Windowing, size: int
) -> Plan:
    """The shards of some parts. Each feeds about `size`."""
    shards: list[Shard] = []
    sequences = full_sequences = 0
    left = windowing.max_windows
    prefixed = windowing.prefix(corpus.specials) is not None
    for part, outline in parts:
        windows = windows_of(corpus, part, outline, windowing)
        sizes = tokens_fed(windows, outline, windowing)[:left]
        windows = windows[:left]
        fed_before = np.cumsum(sizes) - sizes
        starts = np.unique(fed_before // size, return_index=True)[1]
        stops = np.append(starts, len(windows))[1:]
        fed, targets = (np.add.reduceat(n, starts) for n in (sizes, windows.targets))
        shards += [Shard(part, *row) for row in np.stack([starts, stops, fed, targets], 1).tolist()]

        is_one_sequence = windowing.rule.reading.join == "eos"
        lengths = np.array([corpus.tokens]) if is_one_sequence else outline.lengths
        sequences += len(lengths)
        full_sequences += int(np.sum(lengths + prefixed >= windowing.context))
        if left is not None and not (left := left - len(windows)):
            break
    return Plan(shards, sequences, full_sequences)


def merge(plans: list[Plan]) -> Plan:
    return Plan(
        [shard for plan in plans for shard in plan.shards],
        sum(plan.sequences for plan in plans),
        sum(plan.full_sequences for plan in plans),
    )
