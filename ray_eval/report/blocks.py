"""The parts of a report, and how they are drawn in a terminal or as Markdown."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ray_eval.core.errors import printable

WIDTH = 100


class Heading(NamedTuple):
    text: str


class Remark(NamedTuple):
    text: str


class Grid(NamedTuple):
    headers: Sequence[str]
    rows: Iterable[Sequence[str]]
    left: int = 1
    """The first columns, which hold names and text."""
    folding: tuple[int, ...] = (0,)
    """The columns that give way when it is tight."""


Block = Heading | Remark | Grid


def print_blocks(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    previous = None
    for block in blocks:
        if isinstance(previous, Grid) or (previous and isinstance(block, Heading)):
            console.print()
        if isinstance(block, Grid):
            console.print(_table(block))
        else:
            console.print(Text(one_line(block.text), "bold" if isinstance(block, Heading) else ""))
        previous = block


def _table(grid: Grid) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
        header_style="dim",
    )
    for index, header in enumerate(grid.headers):
        table.add_column(
            header,
            justify="left" if index < grid.left else "right",
            no_wrap=index not in grid.folding,
            overflow="fold",
        )
    for cells in grid.rows:
        table.add_row(*(Text(one_line(cell)) for cell in cells))
    return table


def as_markdown(blocks: Iterable[Block]) -> str:
    """Headings and the left columns can hold users' text. Remarks are the product's own words."""
    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            rule = [":--" if n < block.left else "--:" for n in range(len(block.headers))]
            rows = ([*map(_code, r[: block.left]), *r[block.left :]] for r in block.rows)
            parts.append("\n".join(f"| {' | '.join(r)} |" for r in (block.headers, rule, *rows)))
        else:
            parts.append(f"### {_code(block.text)}" if isinstance(block, Heading) else block.text)
    return "\n\n".join(parts) + "\n"


def as_text(blocks: Iterable[Block]) -> str:
    """A line for each row, for a chat that draws no tables."""
    lines = []
    for block in blocks:
        if isinstance(block, Grid):
            lines += ["• " + " · ".join(map(one_line, filter(None, row))) for row in block.rows]
        else:
            lines.append("\n" * isinstance(block, Heading) + one_line(block.text))
    return "\n".join(lines).strip()


def _code(text: str) -> str:
    """Nothing in a code span becomes markup, a link or a mention."""
    fence = "`" + max(re.findall("`+", text), key=len, default="")
    return f"{fence} {one_line(text)} {fence}".replace("|", r"\|") if text else ""


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def number(value: float | None, digits: int, sign: str = "") -> str:
    if value is None:
        return "–"
    fits = not value or 0.5 * 10**-digits <= abs(value) < 10 ** (7 - digits)
    return f"{value:{sign}.{digits}f}" if fits else f"{value:{sign}.2e}"


def percent(share: float | None) -> str:
    """With as many digits as it takes to tell it from none and from all."""
    if share is None:
        return "–"
    if 0.99995 <= share < 1:
        return f"{share:.{min(math.ceil(-math.log10(1 - share)) - 2, 8)}%}"
    return f"{number(100 * share, 2)}%"


def size(count: int | None) -> str:
    if count is None:
        return "–"
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def interval(row: Mapping[str, Any], measure: str, digits: int) -> tuple[str, str]:
    """Two cells: the value, and its ends."""
    low, high = (number(row[f"{measure}_{end}"], digits) for end in ("low", "high"))
    return number(row[measure], digits), "–" if low == "–" else f"{low} – {high}"
