"""Turns a result into a point on curves, under names that every tracker accepts."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from ray_eval.core.fingerprints import digest
from ray_eval.store.columns import Interval
from ray_eval.store.identity import kind_of
from ray_eval.store.records import Domain, Result, SuiteResult

_LONGEST_NAME = 80


class Point(NamedTuple):
    step: int
    time: datetime
    values: dict[str, float]


class Tracker(Protocol):
    destination: object  # a result is logged once to each

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        """Logs into the run with that key, and creates it under that name if there is none."""

    def withdraw(self, run: str, key: str, points: Sequence[Point]) -> bool:
        """Takes points off their curves, and returns whether it could."""
        return False

    def close(self) -> None:
        """Waits until all is sent."""


def run_of(result: Result) -> str:
    """Names its run. A model without a step has no place on its series' curve."""
    return result.series if result.series and result.step is not None else result.model


def curve_of(result: Result, owner: str | None = None) -> str:
    """Returns the start of its curves' names. Any other kind than `owner` has its hash in it."""
    settings = [str(setting) for setting in result.windowing if setting]
    if result.sample_of:
        settings.append("sampled")
    corpus = _safe_name(result.corpus)
    if owner not in (None, kind_of(result)):
        corpus += f"-{kind_of(result)}"
    return f"{corpus}/{'-'.join(settings)}"


def values_of(result: Result, curve: str, domains: Sequence[Domain] = ()) -> dict[str, float]:
    """Returns the values by their names, which start with `curve`."""
    own = {f"metrics/{_safe_name(one.metric)}": one.interval for one in result.metrics or ()}
    if isinstance(result, SuiteResult):
        return _flatten(curve, own | {"score": result.score})
    measures: dict[str, Interval | float | None] = {
        **own,
        "ppl": result.ppl,
        "bpb": result.bpb,
        "entropy_ppl": result.entropy_ppl.value,
        "top1_accuracy": result.top1_accuracy.value,
        "acc": result.answers.acc,
        "acc_norm": result.answers.acc_norm,
        "answer_share": result.answers.answer_share,
        "emitted_loss": result.emitted.emitted_loss,
        "content_loss": result.emitted.content_loss,
        "reasoning_loss": result.emitted.reasoning_loss,
        "tool_call_loss": result.emitted.tool_call_loss,
        "end_of_turn_loss": result.emitted.end_of_turn_loss,
    }
    if result.sample_of:
        measures["share_scored"] = result.share_scored
    if len(domains) > 1:
        measures |= {"macro_ppl": result.macro_ppl, "macro_bpb": result.macro_bpb}
        for domain in domains:
            name = "no domain" if domain.domain is None else _safe_name(domain.domain)
            measures |= {f"{name}/ppl": domain.ppl, f"{name}/bpb": domain.bpb}
    return _flatten(curve, measures)


def _flatten(prefix: str, measures: Mapping[str, Interval | float | None]) -> dict[str, float]:
    values = {}
    for name, measure in measures.items():
        interval = measure if isinstance(measure, Interval) else Interval(measure)
        for suffix, value in zip(("", "_low", "_high"), interval, strict=True):
            if value is not None:
                values[f"{prefix}/{name}{suffix}"] = value
    return values


def _safe_name(name: str) -> str:
    """Replaces the signs that MLflow refuses. A name that changes gets a hash, to stay distinct."""
    safe = re.sub(r"[^\w.\- ]|^\.", "_", name)[:_LONGEST_NAME]
    return safe if safe == name else f"{safe}-{digest(name)[:4]}"
