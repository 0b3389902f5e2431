"""Sorts windows into trees, so that a prefix that they have in common is computed once."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ray_eval.engines.base import Scores, Window
from ray_eval.engines.head import agree

Ints = NDArray[np.int64]
Score = Callable[[Sequence[Window]], list[Scores]]


class Branch(NamedTuple):
    number: int
    """Is the window's index among the windows as they were given."""
    window: Window
    shared: int
    """Counts the leading tokens that the branch before it feeds too."""

    @property
    def fed(self) -> Ints:
        return self.window.ids[:-1]

    @property
    def places(self) -> Ints:
        """Returns the positions before its targets."""
        return np.flatnonzero(self.window.targets[1:])


def in_order(windows: Sequence[Window]) -> list[Branch]:
    """Sorts the windows, so that each shares its longest prefix with the one before it."""

    def key(number: int) -> bytes:
        return windows[number].ids[:-1].astype(">i8").tobytes()

    branches = []
    previous = np.zeros(0, np.int64)
    for number in sorted(range(len(windows)), key=key):
        fed = windows[number].ids[:-1]
        branches.append(Branch(number, windows[number], _common_length(previous, fed)))
        previous = fed
    return branches


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_trees(
    branches: Sequence[Branch], usual: Callable[[Branch], int], most: int, block: int = 1
) -> Iterator[list[Branch]]:
    """Groups the branches into trees that feed at most `most` tokens, if whole blocks are shared.

    A tree that has reached the `usual` size for its first branch ends before the next question.
    """
    tree: list[Branch] = []
    size = 0
    for branch in branches:
        added = len(branch.fed) - branch.shared // block * block
        is_new_question = branch.shared <= branch.places[0]
        if tree and (size + added > most or (is_new_question and size >= usual(tree[0]))):
            yield tree
            tree = []
        if tree:
            tree.append(branch)
            size += added
        else:
            tree = [branch._replace(shared=0)]
            size = len(branch.fed)
    if tree:
        yield tree


def as_given(branches: Sequence[Branch], logprobs: NDArray[np.float32]) -> list[Scores]:
    """Splits the log-probs of all the branches' targets, and restores the windows' order."""
    ends = np.cumsum([len(branch.places) for branch in branches])
    parts = np.split(logprobs, ends[:-1])
    by_number = {branch.number: part for branch, part in zip(branches, parts, strict=True)}
    return [{"logprob": by_number[number]} for number in sorted(by_number)]


def shares_correctly(
    sharing: Score, ordinary: Score, vocabulary: int, prefix: int, ending: int, dtype: torch.dtype
) -> bool:
    """Tells whether three endings of one prefix get the log-probs that each gets alone."""
    rng = np.random.default_rng(0)
    start = rng.integers(vocabulary, size=prefix)
    endings = rng.integers(vocabulary, size=(4, ending))
    endings[:, 0] = 0, 1, 2, 0  # so that the last can replace the first, and is sorted as that is
    is_target = np.arange(prefix + ending) >= prefix

    def logprobs(score: Score, numbers: list[int]) -> torch.Tensor:
        windows = [Window(np.append(start, endings[number]), is_target) for number in numbers]
        return torch.tensor(np.stack([scores["logprob"] for scores in score(windows)]))

    found = logprobs(sharing, [0, 1, 2])
    expected = logprobs(ordinary, [0, 1, 2])
    # In 16 bits a small leak between endings would pass for rounding, but it shows in this.
    after_another = logprobs(sharing, [3, 1, 2])
    if not torch.allclose(found[1:], after_another[1:], atol=1e-4, rtol=0):
        return False
    # Any context gives a random token about the mean, so the mean would hide a difference.
    mean = expected.mean()
    return agree(found - mean, expected - mean, dtype)
