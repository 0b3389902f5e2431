"""Tries a task's metrics on made-up log-probs, which also shows a fault before any model loads."""

import contextlib
import json
import random
from typing import Any, NamedTuple

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.lm_eval.inside.members import Member

_WINS = -0.01
_LOSES = -20.0


class Trial(NamedTuple):
    results: list[dict[str, Any]]
    """Its metrics' items, for random log-probs and then perhaps with each choice as the winner."""
    asks_greedy: bool = False
    rewarded: list[int] | None = None
    """The choices that its metrics reward, if they are its own and tell choices apart."""
    definition: str = ""
    """A hash of those items, if its own code gives them."""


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
        return Trial([member.results(number, made_up)])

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
    if not member.has_own_grading:
        return Trial(results, asks_greedy)
    by_winner = results[1:]
    return Trial(results, asks_greedy, _rewarded(member, by_winner), _hash(by_winner))


def outcome_of(member: Member, trials: list[Trial]) -> str:
    """Returns a hash of all the items, and of what its own aggregations make of them."""
    firsts = [trial.results[0] for trial in trials]
    aggregates = []
    for metric in filter(member.has_own_aggregation, member.task.aggregation()):
        with contextlib.suppress(Exception):  # It need not work on answers that are made up.
            items = [own[metric] for own in firsts if metric in own]
            aggregates.append(member.aggregate(metric, items))
    return _hash([[trial.results for trial in trials], aggregates])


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
        if not member.looks_like_mean(metric) or any(metric not in own for own in by_winner):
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
