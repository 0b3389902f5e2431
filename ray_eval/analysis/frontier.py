"""Weighs a gate's candidates by size: which another beats, and which is the smallest to pass."""

import json
import math
from collections.abc import Iterable, Sequence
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
    """The one at the longest context of a text. A task's context is only a cap on its prompts."""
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


def frontier(group: Sequence[Comparison]) -> list[Point]:
    """Returns a group's candidates, smallest first. Those of unknown size come last."""
    with_cache = counts_cache(group)

    def beats(a: Comparison, b: Comparison) -> bool:
        size_a, size_b = total_size(a, with_cache), total_size(b, with_cache)
        kld_a, kld_b = a.paired.kld.value, b.paired.kld.value
        if size_a is None or size_b is None or kld_a is None or kld_b is None:
            return False
        if size_a == size_b:  # which says little while their caches are unknown
            return with_cache and kld_a < kld_b
        return size_a < size_b and kld_a <= kld_b

    judged = _judged(group)
    points = [
        Point(one, total_size(one, with_cache), any(beats(other, one) for other in judged))
        for one in judged
    ]
    return sorted(points, key=_smallest_first)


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
        longest = max(
            own, key=lambda one: (not one.is_task, one.context, one.paired.kld.value or 0)
        )
        candidates.append(Candidate(longest, total_size(longest, with_cache), verdict))
    return sorted(candidates, key=_smallest_first)


def smallest_passing(candidates: Sequence[Candidate]) -> Candidate | None:
    """Takes what `candidates_of` returns."""
    return next((one for one in candidates if one.verdict == "pass"), None)


def _judged(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return [one for one in comparisons if not one.is_noise_floor]


def _smallest_first(one: Point | Candidate) -> tuple[bool, int, float, float]:
    """Even where a cache's size is unknown, a narrower type makes it smaller."""
    own = one.comparison
    options = json.loads(own.engine_options or "{}")
    width = sum(catalog.of_result(own.engine).cache_bytes(own.dtype, options) or [math.inf])
    cache = width if own.cache_size is None else own.cache_size
    return one.size is None, one.size or 0, cache, own.paired.kld.value or 0
