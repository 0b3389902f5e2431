"""Hashes of runs of words, which case, spacing and punctuation do not change."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ray_eval.spec.windows import Ints, Mask

Hashes = NDArray[np.uint64]

BLOCK_CHARS = 2**17  # so that a block's arrays stay in the processor's cache
_LONGEST_WORD = 1000
_BASE = 0x9E3779B97F4A7C15
_GAP, _LETTER, _SIGN = 0, 1, 2
# Scripts that put no space between words, in which each sign counts as one.
_UNSPACED = [(0xE00, 0x10A0), (0x1780, 0x1800), (0x3040, 0x3100), (0x3400, 0xA000)]
_UNSPACED += [(0xF900, 0xFB00), (0x20000, 0x32400)]
_LAST_CODE = 0x32400


def words_in(texts: Iterable[str]) -> Iterator[Hashes]:
    """The hashes of a text's words, a block at a time. It may be cut into `texts` anywhere."""
    rest = ""
    for text in texts:
        for start in range(0, len(text), BLOCK_CHARS):
            if rest:
                words, rest = _words(rest, is_last=False)
                yield words
            rest = rest[-_LONGEST_WORD:] + text[start : start + BLOCK_CHARS].casefold()
    yield _words(rest, is_last=True)[0]


def runs_of(words: Hashes, length: int) -> Hashes:
    """A hash for each place at which so many words begin."""
    starts = np.arange(max(len(words) - length + 1, 0))
    return _hashed(words, starts, starts + length)


def runs_in(texts: Iterable[str], length: int) -> Iterator[Hashes]:
    held = np.zeros(0, np.uint64)
    for words in words_in(texts):
        held = np.concatenate([held[max(len(held) - length + 1, 0) :], words])
        yield runs_of(held, length)


class Index:
    """A set of hashes. A table of flags turns most others away before the search."""

    def __init__(self, ordered: Hashes) -> None:
        self._ordered = ordered
        bits = min(len(ordered).bit_length() + 4, 30)
        self._shift, self._flags = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._flags[ordered >> self._shift] = True

    def holds(self, hashes: Hashes) -> Mask:
        found: Mask = self._flags[(hashes >> self._shift).view(np.int64)]
        likely = hashes[found]
        found[found] = self._ordered.take(self._ordered.searchsorted(likely), mode="clip") == likely
        return found


def covered(is_shared: Mask, length: int) -> Mask:
    """For each word, whether it lies in a run that is shared. There must be a run."""
    begun = np.cumsum(np.pad(is_shared, (length, length - 1)))
    return begun[length:] > begun[:-length]


def _words(text: str, is_last: bool) -> tuple[Hashes, str]:
    """Unless the text ends here, its last word may go on, and is handed back."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _kinds().take(codes, mode="clip")
    opens = kinds != _GAP
    opens[1:] &= (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    kept = np.flatnonzero(kinds)
    bounds = np.append(np.flatnonzero(opens[kept]), len(kept))
    rest = ""
    if not is_last and kinds[-1] == _LETTER:
        bounds, rest = bounds[:-1], text[kept[bounds[-2]] :]
    return _hashed(codes[kept], bounds[:-1], bounds[1:]), rest


def _hashed(values: NDArray[np.unsignedinteger], starts: Ints, ends: Ints) -> Hashes:
    """A polynomial hash of each range, from one running sum that wraps at 2**64."""
    powers, inverses = _powers(max(len(values), 2 * BLOCK_CHARS).bit_length())
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * powers[: len(values)], out=sums[1:])
    hashes: Hashes = (sums[ends] - sums[starts]) * inverses[starts]
    return (hashes ^ (hashes >> np.uint64(31))) * np.uint64(_BASE)


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> list[Hashes]:
    return [np.full(2**bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))]


@functools.cache
def _kinds() -> NDArray[np.uint8]:
    categories = (unicodedata.category(chr(code))[0] for code in range(_LAST_CODE + 1))
    kinds = np.fromiter((category in "LMN" for category in categories), np.uint8)
    for first, end in _UNSPACED:
        kinds[first:end] *= _SIGN
    return kinds
