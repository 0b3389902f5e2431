"""Token ids, each with its share of the text's bytes and characters."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_eval.corpus.fidelity import Fidelity
from ray_eval.corpus.segments import TEXT_PARTS, Segment, TurnPart
from ray_eval.spec.windows import Ints, Mask

Narrow = NDArray[np.signedinteger[Any]]
"""Integers of the narrowest type that holds them, since a document may have 100 million tokens."""


def narrowest(highest: int) -> np.dtype[Any]:
    # The type is signed, since numpy makes floats of a sum of signed and unsigned numbers.
    return np.min_scalar_type(-int(highest) - 1)


def narrowed(counts: Ints) -> Narrow:
    return counts.astype(narrowest(counts.max(initial=0)))


def bounds_of(sizes: Any) -> Ints:
    """Returns where each item starts when they lie end to end, and where the last one ends."""
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


@dataclass(frozen=True)
class Encoded:
    """The tokens of several texts, end to end."""

    lengths: Ints
    """The number of tokens in each text."""
    ids: NDArray[np.int32]
    bytes: Narrow
    chars: Narrow
    scored: Mask | None = None
    """Which tokens are scored, or None if all are."""
    turn_parts: NDArray[np.int8] | None = None
    """Each token's `TurnPart`, once the texts are cut into segments."""
    fidelity: Fidelity = field(default_factory=Fidelity)

    @classmethod
    def concatenate(cls, parts: list["Encoded"]) -> "Encoded":
        scored = None
        if any(part.scored is not None for part in parts):
            masks = [np.ones(len(p.ids), bool) if p.scored is None else p.scored for p in parts]
            scored = np.concatenate(masks)
        return cls(
            lengths=np.concatenate([part.lengths for part in parts]),
            ids=np.concatenate([part.ids for part in parts]),
            bytes=np.concatenate([part.bytes for part in parts]),
            chars=np.concatenate([part.chars for part in parts]),
            scored=scored,
            fidelity=Fidelity.total([part.fidelity for part in parts]),
        )

    def in_segments(self, texts: list[list[Segment]]) -> "Encoded":
        """Scores all but the prompts, and counts only the text. Each text is given as its segments.

        A token that reaches into a scored segment is scored, and owns only its bytes in the text.
        """
        kept = [text for text, length in zip(texts, self.lengths, strict=True) if length]
        segments = list(itertools.chain.from_iterable(kept))
        parts = np.array([segment.part for segment in segments], np.int8)
        segment_bytes = np.array([len(segment.text.encode()) for segment in segments], np.int64)
        segment_chars = np.array([len(segment.text) for segment in segments], np.int64)

        # A token without bytes goes with the byte after it, or else with its text's last byte.
        token_ends = np.cumsum(self.bytes)
        lengths = self.lengths[self.lengths > 0]
        last_byte = np.repeat(token_ends[np.cumsum(lengths) - 1] - 1, lengths)
        first_byte = np.minimum(token_ends - self.bytes, last_byte)
        turn_parts = parts[np.cumsum(segment_bytes).searchsorted(first_byte, "right")]
        for part in np.unique(parts[parts != TurnPart.PROMPT]):
            reaches_it = _shares_within(self.bytes, segment_bytes, parts == part) > 0
            turn_parts[reaches_it & (turn_parts < part)] = part

        is_text = np.isin(parts, TEXT_PARTS)
        return replace(
            self,
            bytes=_shares_within(self.bytes, segment_bytes, is_text),
            chars=_shares_within(self.chars, segment_chars, is_text),
            scored=turn_parts != TurnPart.PROMPT,
            turn_parts=turn_parts,
        )

    def without_first(self, token: int) -> "Encoded":
        """Removes this token from each text that begins with it."""
        starts = bounds_of(self.lengths)[:-1]
        begins_with_it = (self.lengths > 0) & (np.append(self.ids, -1)[starts] == token)
        places = starts[begins_with_it]
        return Encoded(
            lengths=self.lengths - begins_with_it,
            ids=np.delete(self.ids, places),
            bytes=np.delete(self.bytes, places),
            chars=np.delete(self.chars, places),
            scored=None if self.scored is None else np.delete(self.scored, places),
            turn_parts=None if self.turn_parts is None else np.delete(self.turn_parts, places),
            fidelity=self.fidelity,
        )

    def with_specials(self, before: tuple[int, ...], after: tuple[int, ...]) -> "Encoded":
        """Puts tokens that own no bytes before and after each text that is not empty."""
        has_tokens = self.lengths > 0
        ends = np.cumsum(self.lengths)[has_tokens]
        starts = ends - self.lengths[has_tokens]
        places = np.column_stack([starts] * len(before) + [ends] * len(after)).ravel()
        return Encoded(
            lengths=np.where(has_tokens, self.lengths + len(before + after), 0),
            ids=np.insert(self.ids, places, np.tile(before + after, len(ends))),
            bytes=np.insert(self.bytes, places, 0),
            chars=np.insert(self.chars, places, 0),
            fidelity=self.fidelity,
        )


def bytes_and_chars(
    texts: list[str], lengths: Ints, offsets: Ints, raw_sizes: Ints, continuing: Ints
) -> tuple[Ints, Ints]:
    """Returns each token's bytes and characters. Together, a text's tokens own all of both.

    For a token that is raw bytes, `raw_sizes` says how many it has, and `continuing` how many of
    its first ones continue a character. Both are zero for any other token.
    """
    raw = np.frombuffer("".join(texts).encode(), np.uint8)
    char_starts = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))
    text_bounds = bounds_of([len(text) for text in texts])
    starts, ends = char_starts[offsets + np.repeat(text_bounds[:-1], lengths)[:, None]].T

    # Offsets count whole characters, so a token that stops inside one gives back the bytes that
    # the next tokens continue it with. There are at most three of those.
    only_continues = (raw_sizes > 0) & (continuing == raw_sizes)
    continued = continuing.copy()
    for _ in range(2):
        continued[:-1] = continuing[:-1] + np.where(only_continues[:-1], continued[1:], 0)
    ends[:-1] -= continued[1:]
    # Nor does it reach into a byte token's own bytes, as a space that the tokenizer added would.
    opens_character = (raw_sizes > 0) & (continuing == 0)
    ends[:-1] = np.where(opens_character[1:], np.minimum(ends[:-1], starts[1:]), ends[:-1])

    ends[np.cumsum(lengths) - 1] = char_starts[text_bounds[1:]]
    ends = np.maximum.accumulate(np.maximum(ends, 0))
    # A character counts with its last byte.
    char_ends = np.searchsorted(char_starts[1:], ends, side="right")
    return np.diff(ends, prepend=0), np.diff(char_ends, prepend=0)


def _shares_within(shares: Narrow, segment_sizes: Ints, is_counted: Mask) -> Narrow:
    """Returns how many of each token's bytes or characters lie in the counted segments."""
    before = bounds_of(np.where(is_counted, segment_sizes, 0))
    reached = np.interp(np.cumsum(shares), bounds_of(segment_sizes), before).astype(np.int64)
    return narrowed(np.diff(reached, prepend=0))
