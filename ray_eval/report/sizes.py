"""Says which of a gate's candidates to ship."""

import operator
from collections.abc import Iterator, Mapping, Sequence

from ray_eval.analysis.compare import is_dequantized
from ray_eval.analysis.frontier import (
    UNSCORED,
    Candidate,
    candidates_of,
    counts_cache,
    groups_of,
    smallest_passing,
)
from ray_eval.report.blocks import Finding, quote
from ray_eval.report.formats import joined, size
from ray_eval.report.labels import candidate_label
from ray_eval.report.warnings import FEW_DOCUMENTS
from ray_eval.store.records import Comparison, UnscoredCandidate

_MOST_NAMES = 3


def choice_finding(
    comparisons: Sequence[Comparison], unscored: Sequence[UnscoredCandidate] = (), groups: int = 0
) -> Finding | None:
    """Names the smallest candidate that passes on all of one gate's corpora and protocols.

    The `unscored` have no comparison at all. `groups` is as in `candidates_of`. There is no
    finding where there is no choice.
    """
    candidates = candidates_of(comparisons, groups)
    missing = {quote(one.candidate): one.size for one in unscored}
    if not candidates or len(candidates) + len(missing) < 2:
        return None
    missing |= {_name(one): one.size for one in candidates if one.verdict == UNSCORED}
    inconclusive = {_name(one): one.size for one in candidates if one.verdict == "inconclusive"}
    has_several = max(groups, len(groups_of(comparisons))) > 1
    everywhere = " on every corpus and protocol" if has_several else ""
    passing = [one for one in candidates if one.verdict == "pass"]
    unsized = [_name(one) for one in passing if one.size is None]

    best = smallest_passing(candidates)
    if best is None or best.size is None:
        return Finding(
            [
                *([] if best else [f"No candidate passes{everywhere}."]),
                *_about(unsized, f"passes{everywhere}", f"pass{everywhere}"),
                *(["Without sizes, none is named as the smallest."] if best else []),
                *_about(list(inconclusive), "is inconclusive", "are inconclusive"),
                *_about(list(missing), "could not be scored"),
            ]
        )

    with_cache = counts_cache(comparisons)
    # Where caches are not counted, the same weights may have a smaller one.
    is_less = operator.lt if with_cache else operator.le

    def below(sizes: Mapping[str, int | None]) -> list[str]:
        return [name for name, own in sizes.items() if is_less(own or 0, best.size or 0)]

    return Finding(
        [
            f"The smallest candidate that passes{everywhere} is {_name(best)}.",
            _size_of(best, with_cache),
            *_caveats(best.comparison),
            *_about(unsized, "passes too, at an unknown size", "pass too, at unknown sizes"),
            *_about(
                below(inconclusive),
                "may be a smaller choice, but is inconclusive",
                "may be smaller choices, but are inconclusive",
            ),
            *_about(
                below(missing),
                "may be a smaller choice, but could not be scored",
                "may be smaller choices, but could not be scored",
            ),
        ]
    )


def _caveats(best: Comparison) -> Iterator[str]:
    share = best.full_context_share
    if share is not None and share < FEW_DOCUMENTS and not best.is_task:
        yield f"Few documents ({share:.0%}) fill the context, so it may do worse at that length."
    if is_dequantized(best.engine, best.quantization):
        yield "It was dequantized on torch, and may be further off on llama.cpp."


def _size_of(best: Candidate, with_cache: bool) -> str:
    one = best.comparison
    if not with_cache:
        return (
            f"Its weights take {size(one.size)}. The KV cache is not counted, since its size is "
            "not known for every candidate."
        )
    return (
        f"It takes {size(best.size)}: {size(one.size)} of weights, and {size(one.cache_size)} of "
        f"KV cache at a context of {one.context:,}."
    )


def _name(candidate: Candidate) -> str:
    return quote(candidate_label(candidate.comparison))


def _about(names: Sequence[str], of_one: str, of_several: str = "") -> list[str]:
    """Returns a sentence about a few of the names, or none if there are none."""
    if not names:
        return []
    shown = list(names)
    if len(names) > _MOST_NAMES + 1:
        shown[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES:,} more"]
    return [f"{joined(shown)} {of_several if len(names) > 1 and of_several else of_one}."]
