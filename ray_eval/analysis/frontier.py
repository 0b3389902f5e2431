"""Weighs a gate's candidates by size: which another beats, and which is the smallest to pass."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ray_eval.engines import catalog
from ray_eval.measures.divergence.verdicts import worst
from ray_eval.store.records import Comparison

UNSCORED = "unscored"


class Point(NamedTuple):
    comparison: Comparison
    size: int | None
    is_beaten: bool
    """Whether another is no larger, has no more KLD, and is better in one of the two."""


class Candidate(NamedTuple):
    """Holds one model's standing on all of a gate's corpora, protocols and contexts."""

    comparison: Comparison
    """The one that tries the longest context."""
    size: int | None
    verdict: str
    """The worst of its verdicts. It is `UNSCORED` if it lacks one, and has failed none."""


def groups_of(comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
    """Groups them by the reference's result, and so by corpus, protocol and context."""
    groups: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault((comparison.reference_id, comparison.corpus), []).append(comparison)
    return list(groups.values())


def counts_cache(comparisons: Iterable[Comparison]) -> bool:
    """Says whether sizes include the KV cache. It counts for all candidates, or for none."""
    return all(one.cache_size is not None for one in _judged(comparisons) if one.size is not None)


def total_size(comparison: Comparison, with_cache: bool) -> int | None:
    if comparison.size is None or not with_cache:
        return comparison.size
    return comparison.size + (comparison.cache_size or 0)


def is_smaller(a: Comparison, b: Comparison, with_cache: bool) -> bool:
    """Says whether it is known to be. Uncounted caches still decide between equal weights."""
    size_a, size_b = total_size(a, with_cache), total_size(b, with_cache)
    if size_a is None or size_b is None:
        return False
    if size_a == size_b and not with_cache:
        return _cache_width(a) < _cache_width(b) < math.inf
    return size_a < size_b


def frontier(group: Sequence[Comparison]) -> list[Point]:
    """Returns a group's candidates, smallest first. Those of unknown size come last."""
    with_cache = counts_cache(group)

    def beats(a: Comparison, b: Comparison) -> bool:
        kld_a, kld_b = a.paired.kld.value, b.paired.kld.value
        if a.size is None or kld_a is None or kld_b is None:
            return False
        if with_cache and total_size(a, with_cache) == total_size(b, with_cache):
            return kld_a < kld_b
        return is_smaller(a, b, with_cache) and kld_a <= kld_b

    judged = _judged(group)
    points = [
        Point(one, total_size(one, with_cache), any(beats(other, one) for other in judged))
        for one in judged
    ]
    return sorted(points, key=partial(_smallest_first, with_cache))


def candidates_of(comparisons: Sequence[Comparison], groups: int = 0) -> list[Candidate]:
    """Returns each of a gate's candidates once, smallest first. Those of unknown size come last.

    `groups` is how many the gate asked for, since one in which all failed leaves no comparison.
    """
    with_cache = counts_cache(comparisons)
    wanted = max(groups, len(groups_of(_judged(comparisons))))
    by_model: dict[int | None, list[Comparison]] = {}
    for one in _judged(comparisons):
        by_model.setdefault(one.candidate_number, []).append(one)

    candidates = []
    for own in by_model.values():
        verdict = worst([one.verdict for one in own])
        is_whole = len(groups_of(own)) == wanted and all(one.verdict for one in own)
        if not is_whole and verdict != "fail":
            verdict = UNSCORED
        longest = max(own, key=_reach)
        candidates.append(Candidate(longest, total_size(longest, with_cache), verdict))
    return sorted(candidates, key=partial(_smallest_first, with_cache))


def smallest_passing(candidates: Sequence[Candidate]) -> Candidate | None:
    """Takes what `candidates_of` returns."""
    return next((one for one in candidates if one.verdict == "pass"), None)


def may_be_smaller(one: Candidate, best: Candidate, with_cache: bool) -> bool:
    """Says whether it is smaller than the best, or too little is known to rule that out."""
    if one is best:
        return False
    if one.size == best.size and not with_cache:
        own, of_best = _cache_width(one.comparison), _cache_width(best.comparison)
        return own < of_best or own == math.inf
    return one.size is None or is_smaller(one.comparison, best.comparison, with_cache)


def _judged(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return [one for one in comparisons if not one.is_noise_floor]


def _reach(one: Comparison) -> tuple[bool, int, float]:
    """Texts come before tasks, whose context is only a cap on their prompts."""
    return not one.is_task, one.context, one.full_context_share or 0


def _cache_width(one: Comparison) -> float:
    """Returns the bytes for an entry of a key and of a value, or infinity if they are unknown."""
    options = json.loads(one.engine_options or "{}")
    return sum(catalog.of_result(one.engine).cache_bytes(one.dtype, options) or [math.inf])


def _smallest_first(with_cache: bool, one: Point | Candidate) -> tuple[float, ...]:
    own = one.comparison
    width = 0 if with_cache else _cache_width(own)
    kld = own.paired.kld.value or 0
    return one.size is None, one.size or 0, width, kld, own.candidate_number or 0
