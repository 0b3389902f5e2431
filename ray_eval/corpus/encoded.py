"""Token ids, each with its share of the text's bytes and characters."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_eval.corpus.fidelity import Fidelity
from ray_eval.spec.windows import Ints, Mask

Narrow = NDArray[np.signedinteger[Any]]
"""For arrays with an entry for each token, of which one document may have 100 million."""


def narrowest(highest: int) -> np.dtype[Any]:
    """Signed, since numpy makes floats of a sum of signed and unsigned numbers."""
    return np.min_scalar_type(-int(highest) - 1)


def narrowed(counts: Ints) -> Narrow:
    return counts.astype(narrowest(counts.max(initial=0)))


@dataclass(frozen=True)
class Encoded:
    """The tokens of several texts, end to end."""

    lengths: Ints
    ids: NDArray[np.int32]
    bytes: Narrow
    chars: Narrow
    scored: Mask | None = None
    """None where every token is."""
    fidelity: Fidelity = Fidelity()  # noqa: RUF009 (a tuple)

    @classmethod
    def joined(cls, parts: list["Encoded"]) -> "Encoded":
        names = "lengths", "ids", "bytes", "chars"
        arrays: list[Any] = [np.concatenate([getattr(one, n) for one in parts]) for n in names]
        fidelity = Fidelity(*map(sum, zip(*(one.fidelity for one in parts), strict=True)))
        if all(one.scored is None for one in parts):
            return replace(cls(*arrays), fidelity=fidelity)
        masks = [np.ones(len(one.ids), bool) if one.scored is None else one.scored for one in parts]
        return replace(cls(*arrays), scored=np.concatenate(masks), fidelity=fidelity)

    def scoring_only(self, texts: list[list[str]]) -> "Encoded":
        """Each text is given in stretches, of which every second is scored and counted.

        A token that reaches into such a stretch is scored, and owns its bytes there alone.
        """
        kept = [text for text, length in zip(texts, self.lengths, strict=True) if length]
        counts = np.array([place % 2 for text in kept for place in range(len(text))], bool)
        stretches = list(itertools.chain.from_iterable(kept))
        in_bytes = np.array([len(one.encode()) for one in stretches], np.int64)
        in_chars = np.array([len(one) for one in stretches], np.int64)

        def within(sizes: Ints, shares: Narrow) -> Narrow:
            bounds, counted = (np.append(0, np.cumsum(n)) for n in (sizes, sizes * counts))
            reached = np.interp(np.cumsum(shares), bounds, counted).astype(np.int64)
            return narrowed(np.diff(reached, prepend=0))

        # A token without bytes goes with the byte after it, or with its text's last.
        ends, lengths = np.cumsum(self.bytes), self.lengths[self.lengths > 0]
        last = np.repeat(ends[np.cumsum(lengths) - 1] - 1, lengths)
        stretch = np.cumsum(in_bytes).searchsorted(np.minimum(ends - self.bytes, last), "right")
        owned = within(in_bytes, self.bytes)
        scored = (owned > 0) | counts[stretch]
        return replace(self, bytes=owned, chars=within(in_chars, self.chars), scored=scored)

    def without_opening(self, token: int) -> "Encoded":
        """Less that token, where a text opens with it."""
        starts = np.cumsum(self.lengths) - self.lengths
        opens = (self.lengths > 0) & (np.append(self.ids, -1)[starts] == token)
        arrays = self.ids, self.bytes, self.chars, self.scored
        kept: list[Any] = [np.delete(one, starts[opens]) for one in arrays if one is not None]
        return replace(Encoded(self.lengths - opens, *kept), fidelity=self.fidelity)

    def framed(self, before: tuple[int, ...], after: tuple[int, ...]) -> "Encoded":
        """With tokens that own no bytes put round each text that has any."""
        ends = np.cumsum(self.lengths)[self.lengths > 0]
        starts = ends - self.lengths[self.lengths > 0]
        places = np.column_stack([starts] * len(before) + [ends] * len(after)).ravel()
        added = np.tile(before + after, len(ends))
        return Encoded(
            self.lengths + (self.lengths > 0) * len(before + after),
            np.insert(self.ids, places, added),
            np.insert(self.bytes, places, 0),
            np.insert(self.chars, places, 0),
            fidelity=self.fidelity,
        )


def share_out(texts: list[str], lengths: Ints, offsets: Ints, facts: Ints) -> tuple[Ints, Ints]:
    """Each token's bytes and characters. Together, a text's tokens own all of both."""
    raw = np.frombuffer("".join(texts).encode(), np.uint8)
    char_starts = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))
    text_chars = np.array([len(text) for text in texts], np.int64)
    text_ends = np.cumsum(text_chars)
    starts, ends = char_starts[offsets + np.repeat(text_ends - text_chars, lengths)[:, None]].T

    # Offsets count whole characters, so a token that stops inside one gives back the bytes that
    # the next tokens continue it with. There are three of those at most.
    size, continuing = facts
    continued = continuing.copy()
    for _ in range(2):
        continued[:-1] = (
            continuing[:-1] + (continuing == size)[:-1] * (size > 0)[:-1] * continued[1:]
        )
    ends[:-1] -= continued[1:]
    # Nor does it reach into a byte token's own bytes, as a space that the tokenizer added would.
    opens_character = (size > 0) & (continuing == 0)
    ends[:-1] = np.where(opens_character[1:], np.minimum(ends[:-1], starts[1:]), ends[:-1])

    ends[np.cumsum(lengths) - 1] = char_starts[text_ends]
    ends = np.maximum.accumulate(np.maximum(ends, 0))
    # A character counts with its last byte.
    chars = np.searchsorted(char_starts[1:], ends, side="right")
    return np.diff(ends, prepend=0), np.diff(chars, prepend=0)
