"""Finds the samples that must grow before their regression checks are decided."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.regressions import ChangeFinder
from ray_eval.analysis.reviews import changes_in
from ray_eval.analysis.verdicts import is_decided, is_thin
from ray_eval.measures.turn_parts import is_part
from ray_eval.pipeline.conclusion import baselines_of
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.publish import publish
from ray_eval.steps.rounds import Rates
from ray_eval.store.columns import Interval
from ray_eval.store.records import Change
from ray_eval.store.store import Store

EARLY_ALPHA = 0.005
"""The chance of a wrong decision that all of a job's early rounds share."""
_ROUNDING = 1e-9


class _Drawn(NamedTuple):
    rate: float
    documents: int


_WHOLE = _Drawn(1, 0)


def samples_to_enlarge(
    job: Job, store: Store, finished: list[Evaluation], number: int
) -> dict[Evaluation, Rates]:
    """Makes the checks for the `number`th time. Returns the rates that samples must rise to.

    A check rests on the documents that both sides drew, so an earlier result may have to grow too.
    """
    # A gate's samples grow together, by its own rule.
    samples = {one.id: one for one in finished if one.sampling and not one.sampling.gate}
    if not samples:
        return {}
    results, index = publish(finished, store)
    alpha = EARLY_ALPHA / (number * (number + 1))  # which add up to EARLY_ALPHA
    min_change = job.watch.min_change
    reviews = ChangeFinder(store, index).review(
        results, baselines_of(finished, job), min_change, alpha
    )
    drawn = functools.cache(functools.partial(_drawn_by_domain, store))

    wanted: dict[Evaluation, Rates] = {}
    for change in changes_in(reviews):
        if change.share_scored == 1 or is_decided(_widened(change, alpha), min_change):
            continue
        sides = {key: drawn(key) for key in (change.evaluation_id, change.reference_id)}
        is_everywhere = change.is_overall or is_part(change.domain)
        domains = set().union(*sides.values()) if is_everywhere else {change.domain}
        for domain in domains:
            in_domain = {key: own.get(domain, _WHOLE) for key, own in sides.items()}
            for key, rate in _higher_rates(in_domain, samples):
                now = {name: own.rate for name, own in sides[key].items()}
                rates = wanted.setdefault(samples[key], now)
                rates[domain] = max(rates[domain], rate)
    return wanted


def _higher_rates(
    sides: dict[str, _Drawn], samples: dict[str, Evaluation]
) -> Iterator[tuple[str, float]]:
    """Doubles what the two share, as far as a side that is not in the job allows."""
    fixed = [drawn.rate for key, drawn in sides.items() if key not in samples]
    shared = min(2 * min(drawn.rate for drawn in sides.values()), *fixed, 1)
    for key, drawn in sides.items():
        # A thin one grows all the same, or it would hold back the next result's checks in turn.
        rate = min(2 * drawn.rate, 1) if is_thin(drawn.documents, drawn.rate) else 0
        rate = max(rate, shared)
        if key in samples and rate > drawn.rate * (1 + _ROUNDING):
            yield key, rate


def _drawn_by_domain(store: Store, evaluation_id: str) -> dict[str | None, _Drawn]:
    """Returns nothing for a full result."""
    if not store.has_table("samples", evaluation_id):
        return {}
    weights = store.read_table("samples", evaluation_id, ["document", "weight"])
    documents = store.read_table("documents", evaluation_id, ["document", "domain"])
    by_domain = documents.join(weights, "document").group_by("domain")
    rows = by_domain.agg(1 / pl.max("weight"), pl.len()).rows()
    return {domain: _Drawn(rate, count) for domain, rate, count in rows}


def _widened(change: Change, alpha: float) -> Change:
    """Takes the 95% interval of a change in accuracy to one that misses with a chance of alpha."""
    value, low, high = change.acc_delta
    if value is None or low is None or high is None:
        return change
    factor = NormalDist().inv_cdf(alpha / 2) / NormalDist().inv_cdf(0.025)
    ends = (value + factor * (end - value) for end in (low, high))
    return replace(change, acc_delta=Interval(value, *ends))
