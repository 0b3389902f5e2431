"""What the page is made of. The template escapes every text in these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlencode

from ray_eval.core.fingerprints import digest
from ray_eval.report.blocks import interval, one_line
from ray_eval.report.measures import MEASURES
from ray_eval.store.store import Row
from ray_eval.store.views import marks_of

_LONGEST_NAME = 120

Numbers = Sequence[float | None]


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    style: str = ""
    """Classes of the style sheet."""
    value: float | None = None
    """What it is sorted by, if not its text."""
    link: str = ""
    heat: float | None = None
    """From 0 to 1."""
    bar: dict[str, float] | None = None
    """Where its `low` and `high` ends, its dot (`at`) and `zero` lie, as shares of its width."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    finding: Sequence[str] = ()
    """Sentences that go before it."""
    link: Cell | None = None


@dataclass(frozen=True)
class Line:
    label: str
    x: Numbers
    y: Numbers
    colour: int
    is_dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """scripts/charts.js draws it."""

    title: str
    lines: Sequence[Line]
    x_title: str
    x_scale: Literal["linear", "doubling"]
    y_title: str
    y_scale: Literal["linear", "log"] = "linear"
    note: str = ""


@dataclass(frozen=True)
class Shaded:
    """A passage, whose pieces have their `heat`, and their figures in `note`."""

    title: str
    note: str
    pieces: Sequence[Cell]
    scale: tuple[str, str]
    """What the two ends of the colour scale stand for."""
    is_diverging: bool = False


@dataclass(frozen=True)
class Case:
    """A verdict or a regression."""

    name: Cell
    verdict: Cell
    reason: str
    checks: Table
    evidence: Sequence[Table]
    link: str


Part = Table | Chart | Shaded | Case


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    lead: str
    parts: Sequence[Part] = field(default_factory=list)


def name(text: object, note: str = "", style: str = "") -> Cell:
    return Cell(short(text), short(note), f"name {style}".strip())


def model(row: Row, column: str = "model", note: str = "") -> Cell:
    """With its marks, and a link to its own view."""
    key = key_of(row["evaluation_id"], row[column], row["corpus"])
    notes = ", ".join(filter(None, [marks_of(row), note]))
    return Cell(short(row[column]), short(notes), "name", link=link(view="model", result=key))


def measured(row: Row, measure: str, digits: int, style: str = "") -> Cell:
    value, ends = interval(row, measure, digits)
    return Cell(value, ends.strip("–").replace("–", "to"), style, row[measure])


def estimate(paired: Row, measure: str, link: str = "") -> Cell:
    """Of a comparison, written as the terminal writes it."""
    form = MEASURES[measure][1]
    value, *ends = (paired.get(measure + end) for end in ("", "_low", "_high"))
    known = [form(end) for end in ends if end is not None]
    return Cell("–" if value is None else form(value), " to ".join(known), value=value, link=link)


def counted(count: int) -> Cell:
    return Cell(f"{count:,}", value=count)


def short(text: object) -> str:
    """Cut in the middle, where a path says least."""
    line, half = one_line(str(text)), _LONGEST_NAME // 2
    return line if len(line) <= _LONGEST_NAME else f"{line[:half]}…{line[-half:]}"


def key_of(evaluation_id: str, *names: str) -> str:
    """Of a row of `results`, from its id and the names of its model and corpus."""
    return f"{evaluation_id}-{digest(names)[:4]}"


def link(**choices: object) -> str:
    return f"#{urlencode(choices)}"


def link_to_pair(row: Row, column: str) -> str:
    """To the comparison behind a row of `changes` or `comparisons`."""
    a = key_of(row["reference_id"], row["reference"], row["corpus"])
    return link(view="compare", a=a, b=key_of(row["evaluation_id"], row[column], row["corpus"]))


def bars(differences: Iterable[Numbers]) -> list[Cell]:
    """Each is a value and the ends of its interval. They share a scale, which takes in 0."""
    listed = list(differences)
    known = [0, *(end for ends in listed for end in ends if end is not None)]
    least, span = min(known), max(known) - min(known) or 1

    def bar(value: float | None, low: float | None, high: float | None) -> Cell:
        places = {"at": value, "low": low, "high": high, "zero": 0}
        shares = {n: (at - least) / span for n, at in places.items() if at is not None}
        return Cell(style="bar", bar=None if value is None else shares)

    return [bar(*ends) for ends in listed]
