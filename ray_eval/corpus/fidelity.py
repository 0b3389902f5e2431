"""Measures how much of a text a tokenizer loses or changes. No model predicts those bytes."""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers

from ray_eval.spec.windows import Ints, Mask

_JAMO = range(0x1160, 0x1200)  # These parts of Hangul syllables compose as marks do.


class Fidelity(NamedTuple):
    """Counts of bytes."""

    read: int = 0
    lost: int = 0
    """Those that are dropped, or hidden behind the unknown token."""
    changed: int = 0
    """Those that a normalizer changes."""

    @classmethod
    def total(cls, parts: list["Fidelity"]) -> "Fidelity":
        return cls(
            read=sum(part.read for part in parts),
            lost=sum(part.lost for part in parts),
            changed=sum(part.changed for part in parts),
        )


@dataclass(frozen=True)
class Auditor:
    """Compares texts with the tokens that one tokenizer made of them."""

    unknown_id: int | None
    unknown_token: str | None
    normalizer: Any
    """The normalizer without its steps that can be undone, such as putting ▁ for a space."""
    is_byte_level: bool
    marks_words: bool
    """Whether its tokens show where a word begins or ends, and so imply a space."""

    @classmethod
    def of(cls, backend: Any, definition: dict[str, Any], is_byte_level: bool) -> Self:
        model = definition["model"]
        unknown_id = model.get("unk_id")
        if model.get("unk_token"):
            unknown_id = backend.token_to_id(model["unk_token"])
        unknown_token = None if unknown_id is None else backend.id_to_token(unknown_id)
        marks_words = bool(
            model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
            or model["type"] == "WordLevel"
            or '"Metaspace"' in json.dumps(definition["pre_tokenizer"])
        )
        normalizer = _lossy_normalizer(definition["normalizer"])
        return cls(unknown_id, unknown_token, normalizer, is_byte_level, marks_words)

    def audit(self, texts: list[str], ids: Ints, offsets: Ints, raw_sizes: Ints) -> Fidelity:
        """Counts the bytes that were read, lost and changed.

        `offsets` count the characters of the texts end to end. `raw_sizes` has the size of each
        token that is raw bytes, and zero for any other.
        """
        whole = "".join(texts)
        codes = np.frombuffer(whole.encode("utf-32-le"), np.uint32)
        utf8_sizes = 1 + (codes > 0x7F).view(np.uint8) + (codes > 0x7FF) + (codes > 0xFFFF)
        read = int(utf8_sizes.sum())

        is_known = ids != self.unknown_id
        for token in np.flatnonzero(~is_known):  # A text may itself say <unk>, as WikiText does.
            start, end = offsets[token]
            is_known[token] = whole[start:end].strip(" ") == self.unknown_token
        is_lost = _uncovered(offsets[is_known], len(codes))
        if is_lost.any():
            is_lost &= ~self._is_implied(codes, _uncovered(offsets, len(codes)))
        lost = int(utf8_sizes[is_lost].sum())

        changed, growth = self._changes(texts)
        if self.is_byte_level:  # Offsets miss a byte that is dropped from within a character.
            added_tokens = offsets[is_known & (raw_sizes == 0)]
            kept = sum(len(whole[start:end].encode()) for start, end in added_tokens)
            kept += int(raw_sizes[is_known].sum())
            lost = max(lost, read + growth - kept)
        return Fidelity(read, lost, changed)

    def _is_implied(self, codes: Any, is_dropped: Mask) -> Any:
        """Finds a lone space between words, and a mark that the normalizer put into its letter."""
        is_alone = ~np.append(is_dropped[1:], True) & ~np.append(True, is_dropped[:-1])
        is_implied_space = (codes == ord(" ")) & is_alone & self.marks_words
        if not self.normalizer:
            return is_implied_space
        marks = [code for code in np.unique(codes[is_dropped]).tolist() if _is_mark(code)]
        return is_implied_space | (np.isin(codes, marks) & is_dropped)

    def _changes(self, texts: list[str]) -> tuple[int, int]:
        """Returns how many bytes the normalizer replaces, and by how many it grows the texts."""
        if not self.normalizer:
            return 0, 0
        changed = 0
        growth = 0
        for text in texts:
            normalized = self.normalizer.normalize_str(text)
            if normalized != text:
                gains = byte_counts(normalized.encode()) - byte_counts(text.encode())
                changed += max(int(-gains[gains < 0].sum()), 1)
                growth += int(gains.sum())
        return changed, growth


def _is_mark(code: int) -> bool:
    return code in _JAMO or unicodedata.category(chr(code)).startswith("M")


def byte_counts(raw: bytes) -> Ints:
    return np.bincount(np.frombuffer(raw, np.uint8), minlength=256)


def _uncovered(offsets: Ints, length: int) -> Mask:
    """Says of each character whether no token covers it."""
    starts = np.bincount(offsets[:, 0], minlength=length + 1)
    ends = np.bincount(offsets[:, 1], minlength=length + 1)
    return np.equal(np.cumsum(starts - ends)[:-1], 0)


def _lossy_normalizer(definition: dict[str, Any] | None) -> Any:
    steps = _lossy_steps(definition)
    if not steps:
        return None
    # The library reads a normalizer's JSON only as part of a tokenizer's.
    holder = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    holder["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return tokenizers.Tokenizer.from_str(json.dumps(holder)).normalizer


def _lossy_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step or step["type"] in ("Prepend", "ByteLevel"):
        return []
    if step["type"] == "Sequence":
        return [lossy for inner in step["normalizers"] for lossy in _lossy_steps(inner)]
    marks_spaces = step.get("pattern") == {"String": " "} and step["content"]
    return [] if marks_spaces else [step]
