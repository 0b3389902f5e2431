"""Finds where each token lies in its text, which llama.cpp does not say.

The offsets are those that the `tokenizers` library gives, so that a token owns the same bytes on
either. Text that the tokenizer dropped or did not know is covered by no token.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from ray_eval.corpus.encoded import bounds_of
from ray_eval.corpus.llama_cpp.vocabulary import (
    ADDED,
    LSTRIP,
    RSTRIP,
    SPACE_MARK,
    USER_DEFINED,
    Vocabulary,
)
from ray_eval.spec.windows import Ints

# Where a text and its tokens disagree, this is how far it looks for them to agree again.
_TOKENS_AHEAD = 8
_BYTES_AHEAD = 64
_WHITESPACE = re.compile(rb"\s*")


class Aligner:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.pieces = vocabulary.pieces
        """Each token's bytes, as `as_read` writes them."""
        if vocabulary.marks_spaces:
            self.pieces = [piece.replace(SPACE_MARK.encode(), b" ") for piece in self.pieces]
        single_bytes = b"".join(piece for piece in self.pieces if len(piece) == 1)
        self._unknown_bytes = re.compile(b"[^ %s]*" % re.escape(single_bytes))

    def as_read(self, text: str, mark: str = " ") -> bytes:
        """Returns a text's bytes as the tokenizer sees them. The characters keep their places."""
        return (text.replace(SPACE_MARK, mark) if self._vocabulary.marks_spaces else text).encode()

    def offsets(self, texts: list[str], ids: list[Sequence[int]], parsed_special: bool) -> Ints:
        """Returns the characters at which each token begins and ends in its own text."""
        raws = [self.as_read(text) for text in texts]
        starts: list[int] = []
        ends: list[int] = []
        for text, own_ids in zip(texts, ids, strict=True):
            own_starts, own_ends = self._find(text, own_ids, parsed_special)
            starts += own_starts
            ends += own_ends

        lengths = [len(own_ids) for own_ids in ids]
        first_bytes = np.repeat(bounds_of([len(raw) for raw in raws])[:-1], lengths)
        first_chars = np.repeat(bounds_of([len(text) for text in texts])[:-1], lengths)
        opens_character = np.frombuffer(b"".join([*raws, b" "]), np.uint8) & 0xC0 != 0x80
        char_starts = np.flatnonzero(opens_character)
        # A token that has part of a character covers all of it.
        start_chars = char_starts.searchsorted(first_bytes + np.array(starts, np.int64), "right")
        end_chars = char_starts.searchsorted(first_bytes + np.array(ends, np.int64))
        return np.column_stack([start_chars - 1 - first_chars, end_chars - first_chars])

    def _find(
        self, text: str, ids: Sequence[int], parsed_special: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the bytes at which the tokens begin, and those at which they end."""
        vocabulary = self._vocabulary
        raw = self.as_read(text)
        pieces = [self.pieces[token] for token in ids]
        if not vocabulary.always_adds_space and b"".join(pieces) == raw:
            bounds = list(itertools.accumulate(map(len, pieces), initial=0))
            return bounds[:-1], bounds[1:]

        attributes = [vocabulary.attributes[token] for token in ids]
        unmarked = self.as_read(text, "_")  # Only real whitespace is stripped.
        divides_text = ADDED if parsed_special else USER_DEFINED
        starts: list[int] = []
        ends: list[int] = []
        at = 0
        while len(starts) < len(ids):
            number = len(starts)
            piece = pieces[number]
            attribute = attributes[number]
            is_added = attribute & divides_text
            opens_stretch = not is_added and (number == 0 or attributes[number - 1] & divides_text)
            if opens_stretch and self._adds_space(raw, at):
                piece = piece.removeprefix(b" ")
            place = at
            if is_added and attribute & LSTRIP:
                place = _end_of_run(_WHITESPACE, unmarked, at)

            if raw.startswith(piece, place):
                starts.append(at)
                at = place + len(piece)
                following = b"".join(pieces[number + 1 : number + 2]) if not piece else b""
                if is_added and attribute & RSTRIP:
                    at = _end_of_run(_WHITESPACE, unmarked, at)
                # A space that was added goes with the character after it, if that is known.
                ends.append(at + 1 if following and raw.startswith(following, at) else at)
                continue

            count, place = self._agreement(raw, at, pieces[number : number + _TOKENS_AHEAD])
            is_unknown = any(own & ADDED for own in attributes[number : number + count])
            starts += [at] * count
            ends += [at if is_unknown else place] * count
            at = place
        return starts, ends

    def _adds_space(self, raw: bytes, at: int) -> bool:
        """Says whether a space goes before the stretch of text that begins here."""
        if raw.startswith(b" ", at):
            return self._vocabulary.always_adds_space
        return self._vocabulary.adds_space

    def _agreement(self, raw: bytes, at: int, pieces: list[bytes]) -> tuple[int, int]:
        """Returns how many tokens to pass over, and the place in the text of the one after them."""
        found = _nearest(raw, at, pieces)
        if found is None:
            at = _end_of_run(self._unknown_bytes, raw, at)
            found = _nearest(raw, at, pieces)
        return found or (1, min(at + len(pieces[0]), len(raw)))


def _nearest(raw: bytes, at: int, pieces: list[bytes]) -> tuple[int, int] | None:
    """Finds the piece that is reached by passing over the fewest bytes, in pieces and text."""
    found = []
    passed = 0
    for number, piece in enumerate(pieces):
        place = raw.find(piece, at, at + _BYTES_AHEAD + len(piece))
        if place >= 0 and (number, place) != (0, at):
            found.append((passed + place - at, number, place))
        passed += len(piece)
    return min(found)[1:] if found else None


def _end_of_run(pattern: re.Pattern[bytes], raw: bytes, at: int) -> int:
    match = pattern.match(raw, at)
    return match.end() if match else at
