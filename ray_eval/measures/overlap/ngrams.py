"""Hashes the n-grams of a text's words, whatever their case, spacing and punctuation."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ray_eval.spec.windows import Ints, Mask

Hashes = NDArray[np.uint64]

BLOCK_CHARS = 2**17  # A block's arrays then stay in the processor's cache.

_LONGEST_WORD = 1000
_BASE = 0x9E3779B97F4A7C15

# The kinds of characters. In scripts that put no space between words, each sign counts as a word.
_GAP = 0
_LETTER = 1
_SIGN = 2
_UNSPACED_SCRIPTS = [
    (0xE00, 0x10A0),  # Thai, Lao, Tibetan and Myanmar
    (0x1780, 0x1800),  # Khmer
    (0x3040, 0x3100),  # Japanese kana
    (0x3400, 0xA000),  # Chinese characters, here and in the next two
    (0xF900, 0xFB00),
    (0x20000, 0x32400),
]
_LAST_CODE = 0x32400


def words_in(texts: Iterable[str]) -> Iterator[Hashes]:
    """Yields the hashes of a text's words, a block at a time. `texts` may cut it anywhere."""
    pending = ""
    for text in texts:
        for start in range(0, len(text), BLOCK_CHARS):
            if pending:
                words, pending = _hash_words(pending, is_last=False)
                yield words
            pending = pending[-_LONGEST_WORD:] + text[start : start + BLOCK_CHARS].casefold()
    words, _ = _hash_words(pending, is_last=True)
    yield words


def ngrams_of(words: Hashes, n: int) -> Hashes:
    """Returns a hash for each run of `n` words."""
    starts = np.arange(max(len(words) - n + 1, 0))
    return _hash_ranges(words, starts, starts + n)


def ngrams_in(texts: Iterable[str], n: int) -> Iterator[Hashes]:
    """Yields the hashes of a text's n-grams, a block at a time. `texts` may cut it anywhere."""
    block = np.zeros(0, np.uint64)
    for words in words_in(texts):
        carried = block[max(len(block) - n + 1, 0) :]
        block = np.concatenate([carried, words])
        yield ngrams_of(block, n)


def covered(is_shared: Mask, n: int) -> Mask:
    """Says of each word whether it lies in a shared n-gram. The text must have an n-gram."""
    begun = np.cumsum(np.pad(is_shared, (n, n - 1)))
    return begun[n:] > begun[:-n]


class Index:
    """A set of hashes. A table of flags turns most other hashes away before the binary search."""

    def __init__(self, sorted_hashes: Hashes) -> None:
        bits = min(len(sorted_hashes).bit_length() + 4, 30)
        self._hashes = sorted_hashes
        self._shift = np.uint64(64 - bits)
        self._flags = np.zeros(2**bits, bool)
        self._flags[sorted_hashes >> self._shift] = True

    def contains(self, hashes: Hashes) -> Mask:
        found: Mask = self._flags[(hashes >> self._shift).view(np.int64)]
        candidates = hashes[found]
        nearest = self._hashes.take(self._hashes.searchsorted(candidates), mode="clip")
        found[found] = nearest == candidates
        return found


def _hash_words(text: str, is_last: bool) -> tuple[Hashes, str]:
    """Returns the hashes of the words, and a last word that may go on in the next block."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _character_kinds().take(codes, mode="clip")
    opens_word = kinds != _GAP
    opens_word[1:] &= (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    in_words = np.flatnonzero(kinds)
    bounds = np.append(np.flatnonzero(opens_word[in_words]), len(in_words))
    unfinished = ""
    if not is_last and kinds[-1] == _LETTER:
        bounds = bounds[:-1]
        unfinished = text[in_words[bounds[-1]] :]
    return _hash_ranges(codes[in_words], bounds[:-1], bounds[1:]), unfinished


def _hash_ranges(values: NDArray[np.unsignedinteger], starts: Ints, ends: Ints) -> Hashes:
    """Returns a polynomial hash of each range, from one running sum that wraps at 2**64."""
    powers, inverse_powers = _powers(max(len(values), 2 * BLOCK_CHARS).bit_length())
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * powers[: len(values)], out=sums[1:])
    hashes: Hashes = (sums[ends] - sums[starts]) * inverse_powers[starts]
    return (hashes ^ (hashes >> np.uint64(31))) * np.uint64(_BASE)


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Returns the first 2**bits powers of the base, and those of its inverse."""
    powers = np.full(2**bits, _BASE, np.uint64).cumprod()
    inverse_powers = np.full(2**bits, pow(_BASE, -1, 2**64), np.uint64).cumprod()
    return powers, inverse_powers


@functools.cache
def _character_kinds() -> NDArray[np.uint8]:
    """Returns each code point's kind. Marks and digits count as letters."""
    categories = (unicodedata.category(chr(code))[0] for code in range(_LAST_CODE + 1))
    kinds = np.fromiter((category in "LMN" for category in categories), np.uint8)
    for first, end in _UNSPACED_SCRIPTS:
        script = kinds[first:end]
        script[script == _LETTER] = _SIGN
    return kinds
