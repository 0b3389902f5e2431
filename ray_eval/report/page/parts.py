"""Defines the page's own parts, beside the tables and findings of blocks.py.

parts.html draws them, and escapes every text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ray_eval.report.blocks import Cell, Finding, Table


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[float | None]
    y: Sequence[float | None]
    colour: int
    dash: int = 0  # the number of a pattern, of which 0 is solid
    low: Sequence[float | None] | None = None
    high: Sequence[float | None] | None = None
    names: Sequence[str] | None = None  # of the points, where each is a model


@dataclass(frozen=True)
class Level:
    label: str
    y: float


@dataclass(frozen=True)
class Chart:
    """Holds what scripts/charts.js draws."""

    title: str
    lines: Sequence[Line]
    x_title: str
    x_scale: Literal["linear", "doubling", "log"]
    y_title: str
    y_scale: Literal["linear", "log"] = "linear"
    note: str = ""
    levels: Sequence[Level] = ()
    has_bars: bool = False  # whether every line's intervals are drawn


@dataclass(frozen=True)
class Mark:
    """Holds a candidate of a `Frontier`. Its `label` is a short form of its `name`."""

    name: str
    label: str
    reading: str
    size: int
    kld: float
    low: float | None
    high: float | None
    verdict: str
    is_beaten: bool
    is_chosen: bool


@dataclass(frozen=True)
class Frontier:
    """Holds what scripts/frontier.js draws."""

    points: Sequence[Mark]  # the smallest first
    x_title: str
    ring_title: str
    limit: float | None
    floor: float  # a smaller KLD goes in a row below the log axis


@dataclass(frozen=True)
class Choice:
    """Holds a gate's candidates on one corpus, by size and KLD."""

    title: str
    finding: Finding | None
    frontier: Frontier | None
    note: str
    table: Table


@dataclass(frozen=True)
class Shaded:
    """Holds a passage. Each piece has its colour in `heat`, and its figures in `note`."""

    title: str
    note: str
    pieces: Sequence[Cell]
    scale: tuple[str, str]  # what the two ends of the colour scale stand for
    is_diverging: bool = False


@dataclass(frozen=True)
class Case:
    """Holds a verdict or a regression, with the documents behind it."""

    finding: Finding
    evidence: Sequence[Table]
    curve: Cell | None = None  # a link to it


@dataclass(frozen=True)
class Leaderboard:
    finding: Finding
    table: Table


Part = Table | Chart | Shaded | Case | Choice | Leaderboard


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    lead: str
    parts: Sequence[Part]
