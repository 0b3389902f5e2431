"""Defines the blocks that reports are made of, and draws them in a terminal, as Markdown or text.

page/parts.html draws the same tables and findings as HTML.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
import rich.text
from rich.cells import cell_len

from ray_eval.report.formats import noted, one_line

WIDTH = 100
MOST_ROWS = 20

# `one_line` spells out control characters, so no user's text can hold these two.
_QUOTED = re.compile("\x02(.*?)\x03")


def quote(text: str) -> str:
    """Marks a user's text within a sentence, so that Markdown cannot take it for markup."""
    return f"\x02{one_line(text)}\x03"


def unquoted(sentence: str) -> str:
    return _QUOTED.sub(r"\1", sentence)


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
    repeated: int = 0  # so many columns stand in each part, if a terminal must split it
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
    """Holds what a leaderboard, a regression or a gate has shown. findings.py makes them all."""

    sentences: Sequence[str]  # any user's text in them is marked by `quote`
    verdict: str = ""  # a leaderboard has none, and is drawn without a heading
    subject: Cell | None = None
    where: str = ""
    figures: Sequence[Table] = ()
    link: str = ""  # to the page's comparison of the two models

    @property
    def statement(self) -> str:
        return unquoted(" ".join(self.sentences))


Block = Heading | Remark | Table | Finding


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


def shortened(whole: Table, most: int | None = MOST_ROWS) -> Table:
    """Keeps the first rows, and adds one that counts the rest."""
    if most is None or len(whole.rows) <= most:
        return whole
    more = [Cell()] * max(whole.repeated - 1, 0) + [Cell(f"and {len(whole.rows) - most:,} more")]
    return replace(whole, rows=[*whole.rows[:most], more])


def print_blocks(blocks: Iterable[Block]) -> None:
    console = rich.console.Console(highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    previous = None
    for block in _split_to_fit(_expand_findings(blocks), console.width):
        if isinstance(previous, Table) or (previous and isinstance(block, Heading)):
            console.print()
        if isinstance(block, Table):
            console.print(_rich_table(block))
        else:
            style = "bold" if isinstance(block, Heading) else ""
            console.print(rich.text.Text(_plain_text(block), style))
        previous = block


def as_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in _expand_findings(blocks):
        if isinstance(block, Table):
            parts.append(_markdown_table(block))
        elif isinstance(block, Heading):
            parts.append(f"### {_code(block.text)}")
        else:
            parts.append(_marked_up(block.text))
    return "\n\n".join(parts) + "\n"


def as_text(blocks: Iterable[Block]) -> str:
    """Gives each row a line of its own, for a chat that draws no tables."""
    lines = []
    for block in _expand_findings(blocks):
        if isinstance(block, Table):
            for row in block.rows:
                lines.append("• " + " · ".join(one_line(str(cell)) for cell in row if cell.text))
        elif isinstance(block, Heading):
            lines += ["", _plain_text(block)]
        else:
            lines.append(_plain_text(block))
    return "\n".join(lines).strip()


def _expand_findings(blocks: Iterable[Block]) -> Iterator[Heading | Remark | Table]:
    for block in blocks:
        if not isinstance(block, Finding):
            yield block
            continue
        if block.verdict:
            yield Heading(f"{block.subject} · {block.where}: {block.verdict}")
        yield Remark(" ".join(block.sentences))
        yield from map(shortened, block.figures)


def _split_to_fit(
    blocks: Iterable[Heading | Remark | Table], width: int
) -> Iterator[Heading | Remark | Table]:
    for block in blocks:
        if not isinstance(block, Table) or not block.repeated:
            yield block
            continue
        lines = [block.headers, *block.rows]
        widths = [
            2 + max(cell_len(unquoted(str(line[n]))) for line in lines if n < len(line))
            for n in range(len(block.headers))
        ]
        room = max(width - sum(widths[: block.repeated]), width // 2)
        parts: list[list[int]] = [[]]
        for column in range(block.repeated, len(widths)):
            if parts[-1] and sum(widths[n] for n in (*parts[-1], column)) > room:
                parts.append([])
            parts[-1].append(column)
        for part in parts:
            columns = [*range(block.repeated), *part]
            headers, *rows = ([line[n] for n in columns if n < len(line)] for line in lines)
            yield replace(block, headers=headers, rows=rows)


def _plain_text(block: Heading | Remark) -> str:
    return one_line(unquoted(block.text) if isinstance(block, Remark) else block.text)


def _rich_table(source: Table) -> rich.table.Table:
    drawn = rich.table.Table(
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
        header_style="dim",
    )
    for column, header in enumerate(source.headers):
        drawn.add_column(
            rich.text.Text(unquoted(header.text)),
            justify="left" if header.is_name else "right",
            no_wrap=column not in source.folding,
            overflow="fold",
        )
    for row in source.rows:
        drawn.add_row(*map(_rich_text, row))
    return drawn


def _rich_text(cell: Cell) -> rich.text.Text:
    text = rich.text.Text(one_line(str(cell)))
    if cell.highlight:
        text.highlight_regex(cell.highlight, "bold green")
    return text


def _markdown_table(source: Table) -> str:
    lines = [
        [_marked_up(header.text).replace("|", r"\|") for header in source.headers],
        [":--" if header.is_name else "--:" for header in source.headers],
    ]
    for row in source.rows:
        texts = [_code(str(cell)) if cell.is_name else str(cell) for cell in row]
        lines.append([text.replace("|", r"\|") for text in texts])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _marked_up(sentence: str) -> str:
    return _QUOTED.sub(lambda quoted: _code(quoted[1]), sentence)


def _code(text: str) -> str:
    """Returns a code span, in which nothing becomes markup, a link or a mention."""
    if not text:
        return ""
    fence = "`" + max(re.findall("`+", text), key=len, default="")
    return f"{fence} {one_line(text)} {fence}"
