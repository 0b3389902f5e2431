"""Defines the blocks that reports are made of. drawing.py and page/parts.html draw them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray_eval.report.formats import noted, one_line

MOST_ROWS = 20

# `one_line` spells out control characters, so no user's text can hold these two.
QUOTED = re.compile("\x02(.*?)\x03")


def quote(text: str) -> str:
    """Marks a user's text within a sentence, so that Markdown cannot take it for markup."""
    return f"\x02{one_line(text)}\x03"


def unquoted(sentence: str) -> str:
    return QUOTED.sub(r"\1", sentence)


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    ends: tuple[str, str] | None = None  # of the interval of its value
    is_name: bool = False  # whether it may hold a user's text
    highlight: str = ""  # a pattern of what a terminal colours
    # Only the page uses the rest.
    style: str = ""  # classes of the style sheet
    value: float | None = None  # what it is sorted by, if not its text
    link: str = ""
    heat: float | None = None  # from -1 to 1
    bar: dict[str, float] | None = None  # `low`, `high`, `at` and `zero`, as shares of its width

    def __str__(self) -> str:
        return noted(self.text, " – ".join(self.ends) if self.ends else self.note)


@dataclass(frozen=True)
class Table:
    headers: Sequence[Cell]  # any user's text in them is marked by `quote`
    rows: Sequence[Sequence[Cell]]
    folding: tuple[int, ...] = (0,)  # the columns that wrap in a narrow terminal
    repeated: int = 1  # so many columns stand in each part, if a terminal must split it
    # Only the page uses the rest.
    title: str = ""
    note: str = ""
    link: Cell | None = None


class Heading(NamedTuple):
    text: str


class Remark(NamedTuple):
    text: str  # any user's text in it must be marked by `quote`


@dataclass(frozen=True)
class Finding:
    """Holds what a leaderboard, a regression or a gate has shown."""

    sentences: Sequence[str]  # any user's text in them is marked by `quote`
    verdict: str = ""  # a leaderboard has none, and is drawn without a heading
    subject: Cell | None = None
    where: str = ""
    figures: Sequence[Table] = ()
    link: str = ""  # to the page's comparison of the two models

    @property
    def statement(self) -> str:
        return unquoted(" ".join(self.sentences))


class Point(NamedTuple):
    """Holds one thing that the reader should look into."""

    verdict: str
    text: str  # any user's text in it is marked by `quote`
    link: str = ""  # to where the page has more
    subject: str = ""  # the name of its model or run


@dataclass(frozen=True)
class Opening:
    """Holds what the reader must decide or do. Every kind of output starts with it."""

    sentences: Sequence[str]  # any user's text in them is marked by `quote`
    tone: str = ""  # one of a gate's verdicts
    figure: Table | None = None  # whose note is drawn everywhere, and is marked like a sentence
    points: Sequence[Point] = ()


Block = Heading | Remark | Table | Finding | Opening


def table(
    headers: Sequence[str | Cell],
    rows: Iterable[Sequence[str | Cell]],
    names: int = 1,
    folding: tuple[int, ...] = (0,),
    title: str = "",
    note: str = "",
) -> Table:
    """Makes a table of texts or cells. Its first `names` columns may hold a user's text."""

    def cells(row: Sequence[str | Cell]) -> list[Cell]:
        return [
            one if isinstance(one, Cell) else Cell(one, is_name=column < names)
            for column, one in enumerate(row)
        ]

    return Table(cells(headers), [cells(row) for row in rows], folding, title=title, note=note)


def without_empty_columns(whole: Table) -> Table:
    kept = [
        column
        for column in range(len(whole.headers))
        if any(row[column].text not in ("", "–") for row in whole.rows)
    ]
    return with_columns(whole, kept)


def with_columns(whole: Table, columns: Sequence[int]) -> Table:
    lines = whole.headers, *whole.rows
    headers, *rows = ([line[n] for n in columns if n < len(line)] for line in lines)
    folding = tuple(place for place, column in enumerate(columns) if column in whole.folding)
    return replace(whole, headers=headers, rows=rows, folding=folding)


def shortened(whole: Table, most: int | None = MOST_ROWS) -> Table:
    """Keeps the first rows, and adds one that counts the rest."""
    if most is None or len(whole.rows) <= most:
        return whole
    more = [Cell()] * (whole.repeated - 1) + [Cell(f"and {len(whole.rows) - most:,} more")]
    return replace(whole, rows=[*whole.rows[:most], more])
