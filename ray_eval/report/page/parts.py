"""What the page is made of. The template escapes every text in these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_eval.report.blocks import one_line

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    style: str = ""
    """Classes of the style sheet."""
    heat: float | None = None
    """From 0 to 1."""
    bar: tuple[float, float, float] | None = None
    """The low end, the value and the high end, as shares of its width."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    shown: int = 15
    """The rest are folded away."""


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    legend: Sequence[tuple[str, str]]
    """Colours and names. No name enters the drawing itself."""
    note: str = ""


@dataclass(frozen=True)
class Passage:
    title: str
    tokens: Sequence[tuple[str, float]]
    """Each with its loss in bits."""


@dataclass(frozen=True)
class Record:
    title: str
    fields: Sequence[tuple[str, str]]


Part = Table | Chart | Passage | Record


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    lead: str
    parts: Sequence[Part] = field(default_factory=list)


def name(text: object, note: str = "") -> Cell:
    return Cell(short(text), note, "name")


def short(text: object) -> str:
    """Cut in the middle, where a path says least."""
    line, half = one_line(str(text)), _LONGEST_NAME // 2
    return line if len(line) <= _LONGEST_NAME else f"{line[:half]}…{line[-half:]}"


def bars(rows: Sequence[Any], measure: str) -> list[Cell]:
    """Each row's interval, on a scale that they share."""
    ends = [
        [row[f"{measure}{end}"] or row[measure] for end in ("_low", "", "_high")] for row in rows
    ]
    known = [end for three in ends for end in three if end is not None] or [0]
    least, span = min(known), max(known) - min(known) or 1
    return [
        Cell(
            style="bar",
            bar=None if None in three else _three((end - least) / span for end in three),
        )
        for three in ends
    ]


def _three(values: Iterable[float]) -> tuple[float, float, float]:
    low, value, high = values
    return low, value, high
