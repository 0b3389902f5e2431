"""How much of a text a tokenizer loses or changes. No model is asked to predict those bytes."""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers

from ray_eval.spec.windows import Ints

_JAMO = range(0x1160, 0x1200)  # which compose as marks do


class Fidelity(NamedTuple):
    """In bytes."""

    read: int = 0
    lost: int = 0
    """Dropped, or hidden behind the unknown token."""
    changed: int = 0
    """By a normalizer."""


@dataclass(frozen=True)
class Auditor:
    unknown_id: int | None
    unknown: str | None
    normalizer: Any
    """Without its steps that can be undone, such as putting ▁ for a space."""
    is_byte_level: bool
    marks_words: bool
    """Whether its tokens show where a word begins or ends, and so imply a space."""

    @classmethod
    def of(cls, backend: Any, definition: dict[str, Any], is_byte_level: bool) -> Self:
        model = definition["model"]
        unknown_id = model.get("unk_id")
        if model.get("unk_token"):
            unknown_id = backend.token_to_id(model["unk_token"])
        unknown = None if unknown_id is None else backend.id_to_token(unknown_id)
        marks_words = bool(
            model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
            or model["type"] == "WordLevel"
            or '"Metaspace"' in json.dumps(definition["pre_tokenizer"])
        )
        normalizer = _normalizer(definition["normalizer"])
        return cls(unknown_id, unknown, normalizer, is_byte_level, marks_words)

    def audit(self, texts: list[str], ids: Ints, offsets: Ints, sizes: Ints) -> Fidelity:
        """`offsets` count characters of the texts end to end. `sizes` are those of byte tokens."""
        whole = "".join(texts)
        codes = np.frombuffer(whole.encode("utf-32-le"), np.uint32)
        widths = 1 + (codes > 0x7F).view(np.uint8) + (codes > 0x7FF) + (codes > 0xFFFF)
        read = int(widths.sum())
        is_known = ids != self.unknown_id
        for token in np.flatnonzero(~is_known):  # a text may spell it out, as WikiText does
            is_known[token] = whole[slice(*offsets[token])].strip(" ") == self.unknown
        if (is_lost := _uncovered(offsets[is_known], len(codes))).any():
            is_lost &= ~self._is_implied(codes, _uncovered(offsets, len(codes)))
        lost, (changed, growth) = int(widths[is_lost].sum()), self._changes(texts)
        if self.is_byte_level:  # offsets miss a byte that is dropped from within a character
            spelled = sum(len(whole[a:b].encode()) for a, b in offsets[is_known & (sizes == 0)])
            lost = max(lost, read + growth - int(sizes[is_known].sum()) - spelled)
        return Fidelity(read, lost, changed)

    def _is_implied(self, codes: Any, is_dropped: Any) -> Any:
        """One space between two words, and a mark that the normalizer has put into its letter."""
        is_alone = ~np.append(is_dropped[1:], True) & ~np.append(True, is_dropped[:-1])
        is_space = (codes == ord(" ")) & is_alone & self.marks_words
        if not self.normalizer:
            return is_space
        dropped = np.unique(codes[is_dropped]).tolist()
        marks = [c for c in dropped if c in _JAMO or unicodedata.category(chr(c))[0] == "M"]
        return is_space | (np.isin(codes, marks) & is_dropped)

    def _changes(self, texts: list[str]) -> tuple[int, int]:
        """The bytes that do not come out of the normalizer, and how many more do than go in."""
        changed = growth = 0
        for text in texts if self.normalizer else ():
            if (normal := self.normalizer.normalize_str(text)) != text:
                before, after = (
                    np.bincount(np.frombuffer(one.encode(), np.uint8), minlength=256)
                    for one in (text, normal)
                )
                changed += max(int(np.maximum(before - after, 0).sum()), 1)
                growth += int((after - before).sum())
        return changed, growth


def _uncovered(offsets: Ints, length: int) -> Any:
    starts, ends = (np.bincount(at, minlength=length + 1) for at in offsets.T)
    return np.cumsum(starts - ends)[:-1] == 0


def _normalizer(definition: dict[str, Any] | None) -> Any:
    def steps_of(step: dict[str, Any] | None) -> list[dict[str, Any]]:
        if step and step["type"] == "Sequence":
            return [one for inner in step["normalizers"] for one in steps_of(inner)]
        is_undone = not step or step["type"] in ("Prepend", "ByteLevel")
        is_undone |= bool(step and step.get("pattern") == {"String": " "} and step["content"])
        return [step] if step and not is_undone else []

    if not (steps := steps_of(definition)):
        return None
    bare = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    bare["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return tokenizers.Tokenizer.from_str(json.dumps(bare)).normalizer
