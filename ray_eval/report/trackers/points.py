"""A result as a point on curves, under names that every tracker takes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from ray_eval.core.fingerprints import digest
from ray_eval.store.store import Row
from ray_eval.store.views import CUT

_MEASURES = ("ppl", "ppl_low", "ppl_high", "bpb", "bpb_low", "bpb_high")
_OF_THE_WHOLE = ("entropy_ppl", "top1_accuracy")
_OF_TASKS = [
    name + end for name in ("acc", "acc_norm", "answer_share") for end in ("", "_low", "_high")
]
_LONGEST_NAME = 80


class Point(NamedTuple):
    step: int
    time: datetime
    values: dict[str, float]


class Tracker(Protocol):
    destination: object
    """Where it logs to. A result is logged once to each."""

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        """Into the run with that key, which is made under that name if there is none."""

    def close(self) -> None:
        """Waits until all is sent."""


def run_of(result: Row) -> str:
    """A model without a step has no place on its series' curve."""
    return str(
        result["series"] if result["series"] and result["step"] is not None else result["model"]
    )


def values_of(result: Row, domains: Sequence[Row] = ()) -> dict[str, float]:
    """The names hold the protocol's numbers, so that unlike results never share a curve."""
    cut = [*(result[name] for name in CUT), result["sample_of"] and "sampled"]
    prefix = f"{_plain(result['corpus'])}/{'-'.join(map(str, filter(None, cut)))}"
    values = dict(_named(prefix, result, [*_MEASURES, *_OF_THE_WHOLE, *_OF_TASKS]))
    if result["sample_of"]:
        values |= _named(prefix, result, ["share_scored"])
    if len(domains) > 1:
        values |= _named(prefix, result, ("macro_ppl", "macro_bpb"))
        for row in domains:
            name = "no domain" if row["domain"] is None else _plain(row["domain"])
            values |= _named(f"{prefix}/{name}", row, _MEASURES)
    return values


def _named(prefix: str, row: Row, names: Iterable[str]) -> Iterator[tuple[str, float]]:
    return ((f"{prefix}/{name}", row[name]) for name in names if row[name] is not None)


def _plain(name: str) -> str:
    """MLflow takes few signs. A name that loses any gets a hash, to keep it apart from others."""
    plain = re.sub(r"[^\w.\- ]|^\.", "_", name)[:_LONGEST_NAME]
    return plain if plain == name else f"{plain}-{digest(name)[:4]}"
