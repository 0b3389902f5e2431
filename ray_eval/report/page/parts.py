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
    is_dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """Holds what scripts/charts.js draws."""

    title: str
    lines: Sequence[Line]
    x_title: str
    x_scale: Literal["linear", "doubling"]
    y_title: str
    y_scale: Literal["linear", "log"] = "linear"
    note: str = ""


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


@dataclass(frozen=True)
class Leaderboard:
    finding: Finding
    table: Table


Part = Table | Chart | Shaded | Case | Leaderboard


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    lead: str
    parts: Sequence[Part]
