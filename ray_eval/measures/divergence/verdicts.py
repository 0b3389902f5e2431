"""Holds a comparison's intervals against a gate's limits. See docs/gate.md."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.corpus.segments import TurnPart
from ray_eval.measures.turn_parts import GROSS_RATIOS, PART_DOMAINS
from ray_eval.spec.job import EACH_DOMAIN, NO_DOMAIN, Gate, Limits
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.store.columns import Interval
from ray_eval.store.records import (
    Check,
    Comparison,
    Paired,
    PairedDomain,
    PairedMetric,
    PairedTurnPart,
)

LIMITS = {"max_ppl_ratio": "ppl_ratio", "max_kld": "kld", "min_top1_agreement": "top1_agreement"}
"""The measure that each key limits."""

GATE_VERDICTS = ("fail", "inconclusive", "pass")  # the worst first

_MOST_GROWTH = 1e6


class Verdict(NamedTuple):
    verdict: str
    checks: tuple[Check, ...]
    tokens_needed: int | None
    """About how many more would decide an inconclusive one."""


class _Harm(NamedTuple):
    """A check in terms of something that is worse when larger, and whose limit is positive."""

    value: float
    low: float
    high: float
    limit: float


def judge(
    gate: Gate,
    paired: Paired,
    domains: Sequence[PairedDomain],
    of_accuracy: Sequence[Check] = (),
    turn_parts: Sequence[PairedTurnPart] = (),
) -> Verdict:
    checks = [*_checks(gate, paired, None), *of_accuracy]
    for domain in domains:
        name = domain.domain or NO_DOMAIN
        limits = limits_on(name, gate)
        if limits:
            checks += _checks(limits, domain.paired, name)
    return verdict_of(checks + part_checks(gate, turn_parts), paired.tokens)


def accuracy_checks(gate: Gate, comparison: Comparison) -> list[Check]:
    """Holds `max_acc_drop` against accuracy or, in a task of lm-eval without it, the first metric.

    One that is no mean is judged by its value. Accuracy must then pass too, as it must where some
    questions lack the metric.
    """
    drop = gate.max_acc_drop
    if not (drop and comparison.is_task):
        return []
    accuracy = measured(None, "acc_delta", comparison.answers.acc_delta, -drop)
    metrics = comparison.metrics or ()
    own = next((one for one in metrics if one.metric == "acc"), metrics[0] if metrics else None)
    if own is None or (own.metric == "acc" and own.is_mean and _is_percentage(own)):
        return [accuracy]
    is_enough = own.is_mean and own.questions == comparison.paired.documents
    name = "own acc" if own.metric == "acc" and not is_enough else own.metric
    check = measured(None, f"{name}_delta", own.delta, -drop if own.higher_is_better else drop)
    if not own.is_mean and check.value is not None:
        harm = _as_harm(check)
        check = replace(check, verdict="pass" if harm.value <= harm.limit else "fail")
    return [check] if is_enough else [check, accuracy]


def _is_percentage(metric: PairedMetric) -> bool:
    return max(metric.reference_value or 0, metric.value or 0) > 1


def is_better_when_larger(check: Check) -> bool:
    return check.measure == "top1_agreement" or check.limit < 0


def measured(domain: str | None, measure: str, found: Interval, limit: float) -> Check:
    """Does as `check_of`, where no value means that none could be measured."""
    check = check_of(domain, measure, found, limit)
    return check if found.value is not None else replace(check, value=None, verdict="inconclusive")


def verdict_of(checks: Sequence[Check], tokens: int | None) -> Verdict:
    verdict = worst([check.verdict for check in checks])
    undecided = [check for check in checks if check.verdict == verdict and check.needs_more_text]
    tokens_needed = None
    if undecided and tokens is not None:
        growth = growth_to_decide(undecided)
        if growth < _MOST_GROWTH:
            tokens_needed = math.ceil(tokens * (growth - 1))
    return Verdict(verdict, tuple(checks), tokens_needed)


def judge_spans(gate: Gate, spans: pl.DataFrame) -> Verdict:
    """Leaves out what a server's spans cannot show, since more of them would not show it either."""
    domains = [PairedDomain.from_row(row) for row in by_domain(spans)] if gate.domains else []
    paired = Paired.from_row(paired_measures(spans))
    unknown = [name for name in ("kld", "top1_agreement") if paired.estimates[name].value is None]
    checks = judge(gate, paired, domains).checks
    return verdict_of([check for check in checks if check.measure not in unknown], paired.tokens)


def limits_on(domain: str, gate: Gate) -> Limits | None:
    return gate.domains.get(domain) or gate.domains.get(EACH_DOMAIN)


def part_checks(gate: Gate, turn_parts: Sequence[PairedTurnPart]) -> list[Check]:
    """Checks only the parts that look broken, since a few tokens seldom show that one is not."""
    checks = []
    for paired in turn_parts:
        part = TurnPart[paired.turn_part.upper()]
        limit = GROSS_RATIOS[part] * (gate.max_ppl_ratio or 1)
        checks.append(check_of(PART_DOMAINS[part], "ppl_ratio", paired.ppl_ratio, limit))
    return [check for check in checks if (check.value or 0) > check.limit]


def worst(verdicts: Sequence[str | None]) -> str:
    """With nothing checked, nothing has passed."""
    for verdict in GATE_VERDICTS:
        if verdict in verdicts:
            return verdict
    return "inconclusive"


def _checks(limits: Limits, paired: Paired, domain: str | None) -> list[Check]:
    limited = {measure: getattr(limits, key) for key, measure in LIMITS.items()}
    return [
        check_of(domain, measure, paired.estimates[measure], limit)
        for measure, limit in limited.items()
        if limit
    ]


def check_of(domain: str | None, measure: str, found: Interval, limit: float) -> Check:
    value = math.inf if found.value is None else found.value  # a ratio past the largest float
    check = Check(
        domain=domain,
        measure=measure,
        value=value,
        low=found.low,
        high=found.high,
        limit=limit,
        verdict="inconclusive",
    )
    harm = _as_harm(check)
    if harm.high <= harm.limit:
        return replace(check, verdict="pass")
    if harm.low > harm.limit:
        return replace(check, verdict="fail")
    return check


def _as_harm(check: Check) -> _Harm:
    assert check.value is not None
    if is_better_when_larger(check):
        low = -math.inf if check.high is None else 1 - check.high
        high = math.inf if check.low is None else 1 - check.low
        return _Harm(1 - check.value, low, high, 1 - check.limit)
    high = math.inf if check.high is None else check.high
    if check.measure.endswith("_delta"):
        return _Harm(1 + check.value, 1 + (check.low or 0), 1 + high, 1 + check.limit)
    return _Harm(check.value, check.low or 0, high, check.limit)


def growth_to_decide(undecided: Sequence[Check]) -> float:
    """Returns how many times the text would decide the verdict, if the estimates stayed."""
    return max((growth for _, growth in checks_to_decide(undecided)), default=math.inf)


def checks_to_decide(undecided: Sequence[Check]) -> list[tuple[Check, float]]:
    """Returns those on which the verdict waits, with how many times its text each needs.

    One limit is enough to fail, and it takes all of them to pass. The neediest comes first.
    """
    to_fail: list[tuple[Check, float]] = []
    to_pass: list[tuple[Check, float]] = []
    for check in undecided:
        value, _, high, limit = _as_harm(check)
        if value <= 0:  # the bound on what was never seen shrinks with the count itself
            to_pass.append((check, high / limit))
        elif value == limit or math.isinf(value):
            to_pass.append((check, math.inf))
        else:
            growth = (math.log(high / value) / math.log(limit / value)) ** 2
            (to_pass if value < limit else to_fail).append((check, growth))
    if to_fail:
        return [min(to_fail, key=lambda pair: pair[1])]
    return sorted(to_pass, key=lambda pair: -pair[1])
