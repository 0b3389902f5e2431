"""Tokenizes a long text in chunks, and gives the tokens that one pass would.

One pass takes over a hundred times the text's size in memory. Neighbouring chunks overlap, and are
joined only where both give the same tokens, far from the end of either.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ray_eval.spec.windows import Ints

CHUNK_CHARS = 2**19
OVERLAP_CHARS = 6144
_STARTS_TRIED = 64
_MOST_IDS_IN_A_REPETITION = 8


class Pass(NamedTuple):
    """Tokens, with the characters that each begins and ends at."""

    ids: Ints
    offsets: Ints

    def between(self, start: int, stop: int) -> "Pass":
        """Returns the tokens that begin in this range."""
        inside = (self.offsets[:, 0] >= start) & (self.offsets[:, 0] < stop)
        return Pass(self.ids[inside], self.offsets[inside])

    def equals(self, other: "Pass") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.offsets, other.offsets)


def chunks(
    text: str, encode: Callable[[str], Pass], is_greedy: bool, chunk_chars: int
) -> Iterator[tuple[str, Pass]]:
    """Yields the text in order, each chunk with its tokens.

    `is_greedy` says that ties go to the left, so that even a run of one letter can be divided.
    """

    def encode_range(start: int, stop: int) -> Pass:
        ids, offsets = encode(text[start:stop])
        return Pass(ids, offsets + start)

    start = 0  # where this pass begins
    done = 0  # how much of the text has been yielded
    size = chunk_chars
    while done < len(text):
        stop = min(start + size, len(text))
        tokens = encode_range(start, stop).between(done, stop + 1)
        cut = stop
        if stop < len(text):
            joint = _find_joint(tokens, stop, encode_range, is_greedy)
            if joint is None:
                size *= 2
                continue
            start, cut = joint
            size = chunk_chars
            tokens = tokens.between(done, cut)
        yield text[done:cut], Pass(tokens.ids, tokens.offsets - done)
        done = cut


def _find_joint(
    tokens: Pass, stop: int, encode_range: Callable[[int, int], Pass], is_greedy: bool
) -> tuple[int, int] | None:
    """Returns where the next pass can begin, and from where its tokens are right."""
    third = OVERLAP_CHARS // 3
    middle = stop - 2 * third, stop - third
    expected = tokens.between(*middle)
    starts, ends = expected.offsets.T
    # These tokens have characters, and share none with the next.
    clean_ends = np.flatnonzero((starts[1:] >= ends[:-1]) & (starts[:-1] < ends[:-1]))
    is_repetition = len(np.unique(expected.ids)) <= _MOST_IDS_IN_A_REPETITION
    if len(clean_ends) == 0 or (is_repetition and not is_greedy):
        return None
    # A pass may put a space in front, or count a run from its start, so several starts are tried.
    first_start = stop - OVERLAP_CHARS
    for start in range(first_start, first_start + min(_STARTS_TRIED, third)):
        if encode_range(start, stop + third).between(*middle).equals(expected):
            return start, int(ends[clean_ends[len(clean_ends) // 2]])
    return None
