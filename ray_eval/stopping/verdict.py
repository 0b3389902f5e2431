"""Stops a gate's candidate once its sample shows the verdict. See docs/sampling.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from ray_eval.measures.divergence.reduction import PairReduction
from ray_eval.measures.divergence.verdicts import judge_spans, limits_on, part_checks
from ray_eval.spec.job import NO_DOMAIN, Corpus, Gate, Job, Limits
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import grown
from ray_eval.stopping.base import Evidence, Rule
from ray_eval.store.records import Check

EARLY_TAIL = 0.001
"""The chance of a wrong verdict that each early round may take. The last has 2.5%."""
RARE = 0.002
"""A sample that passes must be large enough to meet damage in this share of the documents."""
MISSED = 0.03
"""The chance that it meets none of them all the same."""

# Each measure as a sum that is worse when larger, and its limit as such a sum for one token.
_HARMS: dict[str, tuple[pl.Expr, Callable[[float], float]]] = {
    "ppl_ratio": (pl.col("nll") - pl.col("reference_nll"), math.log),
    "kld": (pl.col("kld"), float),
    "top1_agreement": (pl.col("flips"), lambda limit: 1 - limit),
}


@dataclass(frozen=True)
class SureVerdict(Rule):
    gate: Gate

    key = "early_stop"
    needs_reference = True

    @classmethod
    def asked_for(cls, job: Job, corpus: Corpus) -> Self | None:
        return cls(job.gate) if job.gate and job.gate.early_stop else None

    @property
    def settings(self) -> dict[str, Any]:
        return {}  # the limits are in the id of each of the gate's samples, the reference's too

    @property
    def is_by_domain(self) -> bool:
        return bool(self.gate.domains)

    def next_rates(self, evidence: Evidence) -> Floats | None:
        reduction = PairReduction(evidence.shards.drawn)
        for group in evidence.shards.read():
            reduction.add(group)
        verdict = sure_verdict(self.gate, reduction.spans(), evidence.losses, evidence.domains)
        broken = part_checks(self.gate, reduction.turn_parts())
        is_sure = verdict == "fail" or any(map(_is_surely_broken, broken))
        is_sure |= verdict == "pass" and not broken
        return None if is_sure else grown(evidence.rates, 2)


@dataclass(frozen=True)
class RareDamage(Rule):
    """Keeps a gate that samples only to a precision from passing damage that it has not met."""

    gate: Gate

    key = "precision"
    needs_reference = True

    @classmethod
    def asked_for(cls, job: Job, corpus: Corpus) -> Self | None:
        is_sampled = corpus.precision or corpus.precision_per_domain
        return cls(job.gate) if is_sampled and job.gate and not job.gate.early_stop else None

    @property
    def settings(self) -> dict[str, Any]:
        return {"rare": RARE}

    @property
    def is_by_domain(self) -> bool:
        return bool(self.gate.domains)

    def next_rates(self, evidence: Evidence) -> Floats | None:
        losses = evidence.losses
        guarded = [losses]
        for domain, rows in zip(evidence.domains, losses.by_domain(), strict=True):
            if limits_on(domain or NO_DOMAIN, self.gate) not in (None, Limits()):
                guarded.append(losses[rows])
        is_met = all(_meets_damage(sample, RARE) for sample in guarded)
        return None if is_met else grown(evidence.rates, 2)


def guard_note() -> str:
    """Tells users what a sample's pass rules out."""
    return (
        f"This pass guards against gross damage in {RARE:.1%} of the documents: the sample meets "
        f"any such group at least {1 - MISSED:.0%} of the time. It may miss rarer damage."
    )


def sure_verdict(
    gate: Gate, spans: pl.DataFrame, sample: Sample, domains: Sequence[str | None]
) -> str | None:
    """Returns the verdict on the sample's spans, if all the documents would surely give it too."""
    verdict, checks, _ = judge_spans(gate, spans)
    if verdict == "inconclusive":
        return None
    sums = [harm.sum().alias(measure) for measure, (harm, _) in _HARMS.items()]
    documents = spans.group_by("document", maintain_order=True).agg(sums)
    names = [name or NO_DOMAIN for name in domains]
    rows_by_domain = dict(zip(names, sample.by_domain(), strict=False))

    def is_sure(check: Check) -> bool:
        harm = np.zeros(len(sample.tokens))
        harm[sample.is_drawn] = documents[check.measure]
        harms = replace(sample, nll=harm, controls=sample.controls[:, :0])
        return _is_sure(check, harms[rows_by_domain[check.domain]] if check.domain else harms)

    deciding = [check for check in checks if check.verdict == verdict]
    if verdict == "fail":
        return "fail" if any(map(is_sure, deciding)) else None
    has_met_every_domain = not gate.domains or spans["domain"].n_unique() == len(domains)
    return "pass" if has_met_every_domain and all(map(is_sure, deciding)) else None


def _is_sure(check: Check, harms: Sample) -> bool:
    if harms.is_drawn.all():
        return True
    _, limit_as_harm = _HARMS[check.measure]
    room = limit_as_harm(check.limit) * harms.tokens.sum() - harms.total.value
    # The whole corpus's verdict would rest on an interval too.
    needed = harms.total.margin(EARLY_TAIL) + 1.96 * math.sqrt(harms.source_variance(harms.tokens))
    if check.verdict == "fail":
        return bool(-room > needed)
    return bool(room > needed) and _meets_damage(harms, RARE)


def _is_surely_broken(check: Check) -> bool:
    """Asks for three times the 95% margin, for the early rounds and the whole corpus's interval."""
    if check.verdict != "fail" or not (check.low and check.value):
        return False
    return math.log(check.value / check.limit) > 3 * math.log(check.value / check.low)


def _meets_damage(sample: Sample, share: float) -> bool:
    """The harm that was seen says nothing of how gross the unseen is, so only the odds can tell."""
    damaged = share * len(sample.probabilities)
    return bool((1 - sample.probabilities.min()) ** max(damaged, 1) <= MISSED)
