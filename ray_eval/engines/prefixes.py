"""Windows that begin alike, as a question's choices do, put in order to share their beginnings."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ray_eval.engines.base import Scores, Window
from ray_eval.engines.head import agree


class Branch(NamedTuple):
    number: int
    """Among the windows as they were given."""
    window: Window
    shared: int
    """How many tokens it feeds as the one before it does."""

    @property
    def fed(self) -> NDArray[np.int64]:
        return self.window.ids[:-1]

    @property
    def places(self) -> NDArray[np.int64]:
        """Those before its targets."""
        return np.flatnonzero(self.window.targets[1:])


def in_order(windows: Sequence[Window]) -> list[Branch]:
    """Each then shares with the one before it all that it shares with any earlier one."""
    order = sorted(range(len(windows)), key=lambda n: windows[n].ids[:-1].astype(">i8").tobytes())
    branches, before = [], np.zeros(0, np.int64)
    for number in order:
        fed = windows[number].ids[:-1]
        both = min(len(fed), len(before))
        shared = int(np.argmax(np.append(fed[:both] != before[:both], True)))
        branches.append(Branch(number, windows[number], shared))
        before = fed
    return branches


def in_trees(
    branches: Sequence[Branch], usual: Callable[[Branch], int], most: int, block: int = 1
) -> Iterator[list[Branch]]:
    """Groups that feed at most so many tokens, if they are shared in whole blocks.

    One that has reached what is `usual` for its first branch ends before the next question.
    """
    tree, size = list[Branch](), 0
    for branch in branches:
        own = len(branch.fed) - branch.shared // block * block
        is_new_question = branch.shared <= branch.places[0]
        if tree and (size + own > most or (is_new_question and size >= usual(tree[0]))):
            yield tree
            tree = []
        size = size + own if tree else len(branch.fed)
        tree.append(branch if tree else branch._replace(shared=0))
    if tree:
        yield tree


def as_given(branches: Sequence[Branch], logprobs: NDArray[np.float32]) -> list[Scores]:
    """From the log-probs of the branches' targets, end to end."""
    parts = np.split(logprobs, np.cumsum([len(branch.places) for branch in branches])[:-1])
    by_number = {branch.number: part for branch, part in zip(branches, parts, strict=True)}
    return [{"logprob": by_number[number]} for number in sorted(by_number)]


def shares_rightly(
    sharing: Callable[[Sequence[Window]], list[Scores]],
    ordinary: Callable[[Sequence[Window]], list[Scores]],
    vocabulary: int,
    prefix: int,
    ending: int,
    dtype: torch.dtype,
) -> bool:
    """Whether three endings of one prefix get the log-probs that each gets alone."""
    rng = np.random.default_rng(0)
    start, endings = (
        rng.integers(vocabulary, size=prefix),
        rng.integers(vocabulary, size=(4, ending)),
    )
    endings[:, 0] = 0, 1, 2, 0  # so that the last can stand in for the one that comes first

    def scored(score: Callable[[Sequence[Window]], list[Scores]], first: int) -> torch.Tensor:
        is_target = np.arange(prefix + ending) >= prefix
        sample = [Window(np.append(start, endings[n]), is_target) for n in (first, 1, 2)]
        return torch.tensor(np.stack([one["logprob"] for one in score(sample)]))

    found, expected = scored(sharing, 0), scored(ordinary, 0)
    # In 16 bits a small leak between endings would pass for rounding, but it shows in this.
    are_apart = torch.allclose(found[1:], scored(sharing, 3)[1:], atol=1e-4, rtol=0)
    # Less their mean, which any context gives a random token.
    return are_apart and agree(found - expected.mean(), expected - expected.mean(), dtype)
