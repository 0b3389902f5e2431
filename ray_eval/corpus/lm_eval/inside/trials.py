"""Tries a task's metrics on made-up log-probs, which also shows a fault before any model loads."""

import json
import random
from typing import Any, NamedTuple

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.lm_eval.inside.members import Member

_WINS = -0.01
_LOSES = -20.0


class Trial(NamedTuple):
    results: str
    """A hash of its metrics."""
    asks_greedy: bool = False
    rewarded: list[int] | None = None
    """The choices that its metrics reward, if they are its own and tell choices apart."""
    definition: str = ""
    """A hash of how its own code gives `acc`."""


class _Untouchable:
    """Takes the place of `is_greedy`, to show whether a metric looks at it."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def try_metrics(member: Member, number: int, requests: int, choices: int) -> Trial:
    chance = random.Random(number)
    made_up = [-(10 ** chance.uniform(-1, 1.5)) for _ in range(requests)]
    if member.is_text:
        return Trial(_hash(member.results(number, made_up)))

    cases = [made_up]
    if member.has_own_grading:
        cases += [
            [_WINS if n == won else _LOSES for n in range(requests)] for won in range(choices)
        ]
    results = [member.results(number, [(one, False) for one in case]) for case in cases]
    asks_greedy = any(
        _depends_on_greedy(member, number, case, own)
        for case, own in zip(cases, results, strict=True)
    )
    trial = Trial(_hash(results), asks_greedy)
    if not member.has_own_grading:
        return trial
    by_winner = results[1:]
    definition = _hash([own.get("acc") for own in by_winner])
    return trial._replace(rewarded=_rewarded(member, by_winner), definition=definition)


def _depends_on_greedy(member: Member, number: int, log_probs: list[float], plain: object) -> bool:
    if not member.has_own_grading:
        return "exact_match" in member.task.aggregation()
    flags: list[Any] = [True, _Untouchable()]
    try:
        others = [member.results(number, [(one, flag) for one in log_probs]) for flag in flags]
    except Exception:
        return True
    return any(_hash(other) != _hash(plain) for other in others)


def _rewarded(member: Member, by_winner: list[dict[str, Any]]) -> list[int] | None:
    """Returns the winners that do best on `acc`, or on the first mean that tells them apart."""
    for metric in sorted(by_winner[0], key=lambda name: name != "acc"):
        if not member.is_mean(metric) or any(metric not in own for own in by_winner):
            continue
        sign = 1 if member.higher_is_better(metric) else -1
        gains = [round(sign * (member.value(metric, own[metric]) or 0), 6) for own in by_winner]
        if len(set(gains)) > 1:
            return [choice for choice, gain in enumerate(gains) if gain == max(gains)]
    return None


def _hash(results: object) -> str:
    """Takes numbers to six digits, on which all machines agree."""
    text = json.dumps(results, default=lambda one: one.tolist() if hasattr(one, "tolist") else None)
    return digest(json.loads(text, parse_float=lambda number: f"{float(number):.6g}"))
