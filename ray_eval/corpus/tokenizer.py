"""Text becomes token ids, and each token gets its share of the text's bytes and characters."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tokenizers

from ray_eval.corpus.chats import ChatTemplate
from ray_eval.spec.windows import Ints, Mask, Specials


@dataclass(frozen=True)
class Encoded:
    """The tokens of several texts, end to end."""

    lengths: Ints
    ids: Ints
    bytes: Ints
    chars: Ints
    scored: Mask | None = None
    """None where every token is."""

    def scoring_only(self, texts: list[list[str]]) -> "Encoded":
        """Each text is given in stretches, of which every second is scored and counted.

        A token that reaches into such a stretch is scored, and owns its bytes there alone.
        """
        kept = [text for text, length in zip(texts, self.lengths, strict=True) if length]
        counts = np.array([place % 2 for text in kept for place in range(len(text))], bool)
        stretches = list(itertools.chain.from_iterable(kept))
        of_bytes = np.repeat(counts, np.array([len(one.encode()) for one in stretches], np.int64))
        of_chars = np.repeat(counts, np.array([len(one) for one in stretches], np.int64))

        def within(mask: Mask, shares: Ints) -> Ints:
            return np.diff(np.append(0, np.cumsum(mask))[np.cumsum(shares)], prepend=0)

        # A token without bytes goes with the byte after it, or with its text's last.
        ends, lengths = np.cumsum(self.bytes), self.lengths[self.lengths > 0]
        last = np.repeat(ends[np.cumsum(lengths) - 1] - 1, lengths)
        owned = within(of_bytes, self.bytes)
        scored = (owned > 0) | of_bytes[np.minimum(ends - self.bytes, last)]
        return Encoded(self.lengths, self.ids, owned, within(of_chars, self.chars), scored)

    def without_opening(self, token: int) -> "Encoded":
        """Less that token, where a text opens with it."""
        assert self.scored is not None
        starts = np.cumsum(self.lengths) - self.lengths
        opens = (self.lengths > 0) & (np.append(self.ids, -1)[starts] == token)
        arrays = self.ids, self.bytes, self.chars, self.scored
        kept: list[Any] = [np.delete(array, starts[opens]) for array in arrays]
        return Encoded(self.lengths - opens, *kept)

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
        )


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as Transformers sets it up, in a form that runs without Transformers."""

    definition: str
    specials: Specials
    adds_before: tuple[int, ...]
    """The special tokens that it adds by default, other than BOS."""
    adds_after: tuple[int, ...]
    fingerprint: str
    chat_template: ChatTemplate | None
    chat_specials: Specials
    """A chat gets no prefix but the BOS that its template opens with."""
    alphabet: str | None = None
    """The only characters that it knows, if it would drop others."""

    def encode(self, texts: list[str], *, parse_special_tokens: bool) -> Encoded:
        """Adds no special token."""
        backend, vocabulary = _load(self)
        backend.encode_special_tokens = not parse_special_tokens
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        lengths = np.array([len(encoding) for encoding in encodings], np.int64)
        flatten = itertools.chain.from_iterable
        ids = np.fromiter(flatten(e.ids for e in encodings), np.int64)
        offsets = np.fromiter(flatten(flatten(e.offsets for e in encodings)), np.int64)
        del encodings
        # A text that yields no token has no bytes to hand out.
        kept = [text for text, length in zip(texts, lengths, strict=True) if length]
        shares = _share_out(kept, lengths[lengths > 0], offsets.reshape(-1, 2), vocabulary[:, ids])
        return Encoded(lengths, ids, *shares)

    def decode(self, ids: Iterable[int]) -> str:
        return str(_load(self)[0].decode([int(token) for token in ids], skip_special_tokens=False))

    def spell_next(self, before: Sequence[int], token: int) -> tuple[str, str]:
        """The text before a token, and what it adds, which alone might lose a leading space."""
        text, longer = self.decode(before), self.decode([*before, token])
        shared = os.path.commonprefix([text, longer])  # noqa: RUF071 (these are no paths)
        return shared, longer[len(shared) :] or self.decode([token])

    def spell(self, ids: Sequence[int]) -> list[str]:
        """A text for each token. A character that is spread over several goes with the last."""
        pieces = (self.spell_next(ids[max(n - 8, 0) : n], token)[1] for n, token in enumerate(ids))
        return [piece.rstrip("\ufffd") for piece in pieces]

    def vocabulary(self) -> dict[int, str | None]:
        """Without a GGUF file's padding. Added tokens are None: their spelling is not reliable."""
        backend = _load(self)[0]
        added = backend.get_added_tokens_decoder()
        return {
            token_id: None if token_id in added else token
            for token, token_id in backend.get_vocab().items()
            if token != f"[PAD{token_id}]"
        }

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        saved = json.loads(text)
        frame = tuple(saved["adds_before"]), tuple(saved["adds_after"])
        if template := saved["chat_template"]:
            template = ChatTemplate(
                template["source"], tuple(map(tuple, template["special_tokens"]))
            )
        specials, chat_specials = (Specials(**saved[key]) for key in ("specials", "chat_specials"))
        definition, fingerprint = saved["definition"], saved["fingerprint"]
        return cls(
            definition, specials, *frame, fingerprint, template, chat_specials, saved["alphabet"]
        )


def _share_out(texts: list[str], lengths: Ints, offsets: Ints, facts: Ints) -> tuple[Ints, Ints]:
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


@functools.lru_cache(maxsize=2)
def _load(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, Ints]:
    """The tokenizer, and two facts by token id that are zero unless the token is raw bytes:
    how many it has, and how many of its first ones continue a character."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    definition = json.loads(tokenizer.definition)
    steps = json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    is_byte_level = '"type": "ByteLevel"' in steps
    added = backend.get_added_tokens_decoder()
    vocabulary = backend.get_vocab()
    facts = np.zeros((2, max(vocabulary.values()) + 1), np.int64)
    for token, token_id in vocabulary.items():
        if is_byte_level and token_id not in added:
            raw = bytes(_BYTE_OF_LETTER.get(letter, 0) for letter in token)
        elif definition["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            raw = bytes.fromhex(token[3:5])
        else:
            continue
        facts[:, token_id] = len(raw), len(raw) - len(raw.lstrip(_CONTINUATION_BYTES))
    return backend, facts


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256)} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
