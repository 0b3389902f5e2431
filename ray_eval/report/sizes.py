"""Says which of a gate's candidates to ship."""

from collections.abc import Collection, Iterator, Sequence

from ray_eval.analysis.compare import is_dequantized
from ray_eval.analysis.frontier import (
    UNSCORED,
    Candidate,
    candidates_of,
    counts_cache,
    groups_of,
    may_be_smaller,
    smallest_passing,
)
from ray_eval.report.blocks import Finding, quote
from ray_eval.report.formats import size, some
from ray_eval.report.labels import candidate_label
from ray_eval.report.warnings import FEW_DOCUMENTS
from ray_eval.store.records import Comparison, UnscoredCandidate


def choice_finding(
    comparisons: Sequence[Comparison],
    unscored: Sequence[UnscoredCandidate] = (),
    groups: int = 0,
    asked: Collection[int] = (),
) -> Finding | None:
    """Names the smallest candidate that passes on all of one gate's corpora and protocols.

    The `unscored` have no comparison at all. `groups` is as in `candidates_of`, and `asked`
    has the contexts that the job gave. There is no finding where there is no choice.
    """
    candidates = candidates_of(comparisons, groups)
    are_servers = all(one.is_served for one in comparisons)  # which have no size to choose by
    if are_servers or not candidates or len(candidates) + len(unscored) < 2:
        return None
    has_several = max(groups, len(groups_of(comparisons))) > 1
    everywhere = " on every corpus and protocol" if has_several else ""

    best = smallest_passing(candidates)
    if best is None or best.size is None:
        passing, inconclusive, missing = _by_verdict(candidates, unscored)
        return Finding(
            [
                *([] if best else [f"No candidate passes{everywhere}."]),
                *_about(passing, f"passes{everywhere}", f"pass{everywhere}"),
                *(["Without sizes, none is named as the smallest."] if best else []),
                *_about(inconclusive, "is inconclusive", "are inconclusive"),
                *_about(missing, "could not be scored"),
            ]
        )

    with_cache = counts_cache(comparisons)
    passing, inconclusive, missing = _by_verdict(
        [one for one in candidates if may_be_smaller(one, best, with_cache)],
        [one for one in unscored if (one.size or 0) <= best.size],  # only its weights are known
    )
    return Finding(
        [
            f"The smallest candidate that passes{everywhere} is {_name(best)}.",
            _size_of(best, with_cache),
            *_caveats(best.comparison, asked),
            *_about(passing, "passes too, at an unknown size", "pass too, at unknown sizes"),
            *_about(
                inconclusive,
                "may be a smaller choice, but is inconclusive",
                "may be smaller choices, but are inconclusive",
            ),
            *_about(
                missing,
                "may be a smaller choice, but could not be scored",
                "may be smaller choices, but could not be scored",
            ),
        ]
    )


def _by_verdict(
    candidates: Sequence[Candidate], unscored: Sequence[UnscoredCandidate]
) -> tuple[list[str], list[str], list[str]]:
    """Names those that pass, those that are inconclusive, and those that could not be scored."""

    def names(verdict: str) -> list[str]:
        return [_name(one) for one in candidates if one.verdict == verdict]

    missing = [quote(one.candidate) for one in unscored] + names(UNSCORED)
    return names("pass"), names("inconclusive"), missing


def _caveats(best: Comparison, asked: Collection[int]) -> Iterator[str]:
    share = best.full_context_share
    is_untried = share is not None and share < FEW_DOCUMENTS and not best.is_task
    if is_untried and best.context in asked:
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
    return [f"{some(names)} {of_several if len(names) > 1 and of_several else of_one}."]
