"""Tokenizes a long text in stretches, and gives the tokens that one pass would.

One pass takes over a hundred times the text's size in memory. Neighbouring stretches overlap, and
are joined only where both give the same tokens, far from the end of either.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ray_eval.spec.windows import Ints

STRETCH_CHARS = 2**19
OVERLAP_CHARS = 6144
_RESTARTS = 64


class Pass(NamedTuple):
    """Tokens, with the characters that each begins and ends at."""

    ids: Ints
    offsets: Ints

    def between(self, start: int, stop: int) -> "Pass":
        """Those that begin there."""
        own = (self.offsets[:, 0] >= start) & (self.offsets[:, 0] < stop)
        return Pass(self.ids[own], self.offsets[own])


def stretches(
    text: str, encode: Callable[[str], Pass], is_greedy: bool
) -> Iterator[tuple[str, Pass]]:
    """The text in order, each stretch with its tokens.

    `is_greedy` says that ties go to the left, so that even a run of one letter can be divided.
    """

    def over(start: int, stop: int) -> Pass:
        ids, offsets = encode(text[start:stop])
        return Pass(ids, offsets + start)

    start = done = 0  # where this pass begins, and how far the text has been given out
    size = STRETCH_CHARS
    while done < len(text):
        stop = min(start + size, len(text))
        current = over(start, stop).between(done, stop + 1)
        joint = (stop, stop) if stop == len(text) else _joint(current, stop, over, is_greedy)
        if joint is None:
            size *= 2
            continue
        (start, cut), size = joint, STRETCH_CHARS
        ids, offsets = current if cut == len(text) else current.between(done, cut)
        yield text[done:cut], Pass(ids, offsets - done)
        done = cut


def _joint(
    current: Pass, stop: int, over: Callable[[int, int], Pass], is_greedy: bool
) -> tuple[int, int] | None:
    """Where the next pass can begin, and from where its tokens hold."""
    third = OVERLAP_CHARS // 3
    middle = stop - 2 * third, stop - third
    expected = current.between(*middle)
    starts, ends = expected.offsets.T
    clean = np.flatnonzero((starts[1:] >= ends[:-1]) & (starts[:-1] < ends[:-1]))
    if not len(clean) or not (is_greedy or len(np.unique(expected.ids)) > 8):
        return None
    # A pass may put a space in front, or count a run from its start, so several starts are tried.
    for start in range(stop - OVERLAP_CHARS, stop - OVERLAP_CHARS + min(_RESTARTS, third)):
        found = over(start, stop + third).between(*middle)
        if all(map(np.array_equal, found, expected)):
            return start, int(ends[clean[len(clean) // 2]])
    return None
