"""Finds one model's results at several contexts, and what each longer context gains."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ray_eval.analysis.compare import Compared, compare_results
from ray_eval.store.identity import scorer_of
from ray_eval.store.records import Result
from ray_eval.store.store import Store


@dataclass(frozen=True)
class Sweep:
    results: list[Result]  # the shortest context comes first
    steps: list[Compared]
    """Each context against the one before."""
    enough: Result | None
    """The shortest context from which every longer one surely gains less than `min_change`."""


def sweeps_in(results: Iterable[Result]) -> list[list[Result]]:
    """Groups the results that differ only in context. Of a recipe, it keeps one last checkpoint."""
    fixed: dict[object, dict[int, Result]] = {}
    growing: dict[object, dict[int, Result]] = {}  # whose stride is a share of the context
    for one in results:
        if not (one.is_task or one.withdrawn):
            model = one.model, one.revision, scorer_of(one), one.tokenizer_fingerprint
            text = one.corpus, one.corpus_fingerprint, one.protocol, one.max_windows
            fixed.setdefault((model, text, one.stride), {})[one.context] = one
            if one.stride:
                share = round(one.stride / one.context, 2)
                growing.setdefault((model, text, share), {})[one.context] = one

    sweeps = [own for own in fixed.values() if len(own) > 1]
    swept = {one.evaluation_id for own in sweeps for one in own.values()}
    sweeps += [
        own
        for own in growing.values()
        if len(own) > 1 and not swept.issuperset(one.evaluation_id for one in own.values())
    ]
    ordered = [[own[context] for context in sorted(own)] for own in sweeps]

    def place(result: Result) -> object:
        return result.recipe or result.run, result.corpus

    firsts = sorted(
        (own[0] for own in ordered), key=lambda one: (one.step is None, one.step or 0, one.model)
    )
    last = {place(one): one.model for one in firsts}
    return [own for own in ordered if own[0].model == last[place(own[0])]]


def measure_sweep(results: list[Result], min_change: float, store: Store) -> Sweep:
    """Raises `InputError` if the contexts did not score the same text."""

    named = [replace(one, model=f"Context {one.context}") for one in results]  # for an error

    @functools.cache
    def compared(shorter: int, longer: int) -> Compared:
        return compare_results(named[shorter], named[longer], store)

    def is_enough(shorter: int) -> bool:
        """Holds it against every longer context, since small gains add up."""
        ratios = (compared(shorter, n).paired.ppl_ratio for n in range(shorter + 1, len(results)))
        return all((ratio.low or 0) > 1 - min_change for ratio in ratios)

    steps = list(itertools.starmap(compared, itertools.pairwise(range(len(results)))))
    enough = next(filter(is_enough, range(len(results) - 1)), None)
    return Sweep(results, steps, None if enough is None else results[enough])
