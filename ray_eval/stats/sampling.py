"""Decides which documents a round draws. See docs/sampling.md.

Each document has a fixed random key between 0 and 1, and is drawn once its inclusion probability
has passed that.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ray_eval.spec.windows import Ints, Mask
from ray_eval.stats.intervals import Floats

FIRST_ROUND = 460
"""So many documents meet any given 1% of a corpus 99% of the time."""
FEWEST_OF_A_DOMAIN = 16
LONG = 3
"""Past so many times the mean size, a document's probability grows with its size."""
_NEARLY_ALL = 0.9

Hashes = NDArray[np.uint64]


def random_keys(hashes: Hashes, seed: int) -> Floats:
    """They depend on the text and the seed alone. Copies of one text each get their own."""
    by_hash = np.argsort(hashes, kind="stable")
    ordered = hashes[by_hash]
    copy = np.empty(len(hashes), np.uint64)
    copy[by_hash] = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    salt = np.frombuffer(hashlib.sha256(str(seed).encode()).digest(), "<u8")[0]
    return (_mixed(_mixed(hashes ^ salt) + copy) >> 11) / 2.0**53


def _mixed(values: Hashes) -> Hashes:
    """Applies SplitMix64, which no library's upgrade can change."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> 31, np.uint64)


@dataclass(frozen=True)
class Design:
    """Its arrays have an entry for each document. A round has a sampling rate for each domain."""

    keys: Floats
    sizes: Ints
    """In bytes, so that they are the same under every tokenizer."""
    domains: Ints
    """Numbered from 0."""
    is_by_domain: bool
    """Whether each domain must speak for itself."""
    is_new: Mask | None = None
    """Those that a control variate lacks. However few, they must not go unseen."""

    def first_rates(self) -> Floats:
        counts = np.bincount(self.domains).astype(float)
        if self.is_by_domain:
            return _capped(_first_rate(counts))
        fewest = min(FEWEST_OF_A_DOMAIN, FIRST_ROUND / len(counts))
        return _capped(np.maximum(_first_rate(counts.sum()), fewest / counts))

    def probabilities(self, rates: Floats) -> Floats:
        return np.minimum(rates[self.domains] * self._boosts, 1)

    def drawn(self, rates: Floats) -> Mask:
        return self.keys < self.probabilities(rates)

    @cached_property
    def _boosts(self) -> Floats:
        """With these factors, no drawn document stands for much more text than any other."""
        groups = self.domains if self.is_by_domain else np.zeros_like(self.domains)
        means = np.bincount(groups, self.sizes) / np.bincount(groups)
        boosts: Floats = np.maximum(self.sizes / np.maximum(LONG * means[groups], 1), 1)
        if self.is_new is not None and self.is_new.any():
            more = _first_rate(self.is_new.sum()) / self.first_rates()[self.domains[self.is_new]]
            boosts[self.is_new] *= np.maximum(more, 1)
        return boosts


def grown(rates: Floats, times: float | Floats) -> Floats:
    return _capped(rates * times)


def _first_rate(documents: ArrayLike) -> Floats:
    return np.asarray(-np.expm1(-FIRST_ROUND / np.asarray(documents)))


def _capped(rates: Floats) -> Floats:
    return np.where(rates < _NEARLY_ALL, rates, 1.0)
