"""Holds a comparison's intervals against limits. See docs/gate.md."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_eval.spec.job import EACH_DOMAIN, Gate, Limits
from ray_eval.store.store import Row

_MEASURES = {
    "max_ppl_ratio": "ppl_ratio",
    "max_kld": "kld",
    "min_top1_agreement": "top1_agreement",
    "max_acc_drop": "acc_delta",
}


class Check(NamedTuple):
    """One limit, on all the text or on a domain."""

    domain: str | None
    measure: str
    value: float
    low: float | None
    high: float | None
    limit: float
    verdict: str


def judge(gate: Gate, comparison: Row, domains: Sequence[Row]) -> Row:
    """The columns `verdict`, `checks` and `tokens_needed`."""
    checks = list(_checks(gate, comparison, None))
    for row in domains:
        name = row["domain"] or "(none)"
        checks += _checks(gate.domains.get(name) or gate.domains.get(EACH_DOMAIN), row, name)
    verdict = worst([check.verdict for check in checks])
    growth = _growth([c for c in checks if c.verdict == verdict == "inconclusive"])
    return {
        "verdict": verdict,
        "checks": [check._asdict() for check in checks],
        "tokens_needed": math.ceil(comparison["tokens"] * (growth - 1)) if growth < 1e6 else None,
    }


def worst(verdicts: Sequence[str | None]) -> str:
    """With nothing checked, nothing has passed."""
    return next((v for v in ("fail", "inconclusive", "pass") if v in verdicts), "inconclusive")


def _checks(limits: Limits | None, row: Row, domain: str | None) -> Iterator[Check]:
    for key, measure in _MEASURES.items():
        if limit := getattr(limits, key, None):
            if measure == "acc_delta" and row.get(measure) is None:
                continue  # it is no task
            ends = row[measure], row[f"{measure}_low"], row[f"{measure}_high"]
            check = Check(
                domain, measure, *ends, -limit if measure == "acc_delta" else limit, "inconclusive"
            )
            _, best, worst_case, allowed = _as_harm(check)
            verdict = "pass" if worst_case <= allowed else "fail" if best > allowed else None
            yield check._replace(verdict=verdict or check.verdict)


def _as_harm(check: Check) -> tuple[float, float, float, float]:
    """The value, interval and limit of something that is positive, and worse when larger."""
    if check.measure in ("top1_agreement", "acc_delta"):
        low = 0 if check.high is None else 1 - check.high
        return (
            1 - check.value,
            low,
            math.inf if check.low is None else 1 - check.low,
            1 - check.limit,
        )
    return check.value, check.low or 0, math.inf if check.high is None else check.high, check.limit


def _growth(undecided: list[Check]) -> float:
    """How many times the text would settle the verdict, if the estimates stayed as they are."""
    failing: list[float] = []
    passing: list[float] = []
    for value, _, high, limit in map(_as_harm, undecided):
        if not value:  # the bound on what was never seen shrinks with the count itself
            passing.append(high / limit)
        else:
            distance = math.log(limit / value)
            growth = (math.log(high / value) / distance) ** 2 if distance else math.inf
            (passing if distance >= 0 else failing).append(growth)
    # One limit is enough to fail, and it takes all of them to pass.
    return min(failing) if failing else max(passing, default=math.inf)
