"""Draws blocks in a terminal, as Markdown, or as text for a chat."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
import rich.text
from rich.cells import cell_len

from ray_eval.report.blocks import (
    QUOTED,
    Block,
    Cell,
    Finding,
    Heading,
    Opening,
    Point,
    Remark,
    Table,
    shortened,
    unquoted,
    with_columns,
)
from ray_eval.report.formats import one_line

WIDTH = 100
_COLOURS = {"pass": "green", "inconclusive": "yellow", "fail": "red"}


class _Answer(NamedTuple):
    """Holds an opening's sentences, of which the first stands out."""

    first: str
    rest: str
    tone: str


_Plain = Heading | Remark | Table | _Answer | list[Point]


def print_blocks(blocks: Iterable[Block]) -> None:
    console = rich.console.Console(highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    previous = None
    for block in _expanded(blocks):
        if isinstance(previous, Table | list) or (previous and isinstance(block, Heading)):
            console.print()
        if isinstance(block, Table):
            for number, part in enumerate(_split_to_fit(block, console.width)):
                if number:
                    console.print()
                console.print(_rich_table(part, console.width), crop=False)
        elif isinstance(block, list):
            for point in block:
                _print_words(console, _line_of(point), indent="  ")
        elif isinstance(block, _Answer):
            _print_words(console, unquoted(block.first), f"bold {_COLOURS.get(block.tone, '')}")
            _print_words(console, unquoted(block.rest))
        else:
            _print_words(console, _plain_text(block), "bold" if isinstance(block, Heading) else "")
        previous = block


def as_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in _expanded(blocks):
        if isinstance(block, Table):
            parts.append(_markdown_table(block))
        elif isinstance(block, list):
            parts.append("\n".join(f"- **{one.verdict}**: {_marked_up(one.text)}" for one in block))
        elif isinstance(block, _Answer):
            parts.append(f"**{_marked_up(block.first)}** {_marked_up(block.rest)}".rstrip())
        elif isinstance(block, Heading):
            parts.append(f"### {_code(block.text)}")
        else:
            parts.append(_marked_up(block.text))
    return "\n\n".join(parts) + "\n"


def as_text(blocks: Iterable[Block]) -> str:
    """Gives each row a line of its own, for a chat that draws no tables."""
    lines = []
    for block in _expanded(blocks):
        if isinstance(block, Table):
            for row in block.rows:
                lines.append("• " + " · ".join(one_line(str(cell)) for cell in row if cell.text))
        elif isinstance(block, list):
            lines += map(_line_of, block)
        elif isinstance(block, _Answer):
            lines.append(unquoted(f"{block.first} {block.rest}").rstrip())
        elif isinstance(block, Heading):
            lines += ["", _plain_text(block)]
        else:
            lines.append(_plain_text(block))
    return "\n".join(lines).strip()


def _expanded(blocks: Iterable[Block]) -> Iterator[_Plain]:
    for block in blocks:
        if isinstance(block, Opening):
            first, *rest = block.sentences
            yield _Answer(first, " ".join(rest), block.tone)
            if block.figure:
                yield block.figure
            if block.figure and block.figure.note:
                yield Remark(block.figure.note)
            if block.points:
                yield list(block.points)
        elif isinstance(block, Finding):
            if block.verdict:
                yield Heading(f"{block.subject} · {block.where}: {block.verdict}")
            yield Remark(" ".join(block.sentences))
            yield from map(shortened, block.figures)
        else:
            yield block


def _line_of(point: Point) -> str:
    return f"• {point.verdict}: {unquoted(point.text)}"


def _print_words(
    console: rich.console.Console, text: str, style: str = "", indent: str = ""
) -> None:
    """Breaks lines between words alone, so that a name or a path can be copied whole."""
    lines = textwrap.wrap(
        text,
        console.width,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    for line in lines:
        console.print(rich.text.Text(line, style), soft_wrap=True)


def _least_widths(source: Table, width: int) -> list[int]:
    """Gives each column room for its longest cell or, if it folds, for its longest word."""
    widths = []
    for column in range(len(source.headers)):
        cells = (line[column] for line in (source.headers, *source.rows) if column < len(line))
        texts = [one_line(unquoted(str(cell))) for cell in cells]
        if column in source.folding:
            words = (word for text in texts for word in text.split())
            widths.append(min(max(map(cell_len, words), default=0), width * 2 // 3))
        else:
            widths.append(max(map(cell_len, texts)))
    return widths


def _split_to_fit(source: Table, width: int) -> Iterator[Table]:
    """Splits a table by its columns, where it would otherwise break a word or cut a number."""
    widths = [2 + least for least in _least_widths(source, width)]
    room = width + 2 - sum(widths[: source.repeated])
    parts: list[list[int]] = [[]]
    for column in range(source.repeated, len(widths)):
        if _is_interval(source, column):
            parts[-1].append(column)
            continue
        together = [column, column + 1] if _is_interval(source, column + 1) else [column]
        if parts[-1] and sum(widths[n] for n in (*parts[-1], *together)) > room:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        yield with_columns(source, [*range(source.repeated), *part])


def _is_interval(source: Table, column: int) -> bool:
    """Says whether the column belongs with the one before it."""
    return column < len(source.headers) and source.headers[column].text == "95% interval"


def _widths(source: Table, width: int) -> list[int]:
    """Shares the spare room among the columns that fold, the most modest first."""
    widths = _least_widths(source, width)
    whole = _least_widths(replace(source, folding=()), width)
    spare = max(width + 2 - sum(2 + least for least in widths), 0)
    folding = [column for column in range(len(widths)) if whole[column] > widths[column]]
    folding.sort(key=lambda column: whole[column] - widths[column])
    for done, column in enumerate(folding):
        more = min(whole[column] - widths[column], spare // (len(folding) - done))
        widths[column] += more
        spare -= more
    return widths


def _plain_text(block: Heading | Remark) -> str:
    return one_line(unquoted(block.text) if isinstance(block, Remark) else block.text)


def _rich_table(source: Table, width: int) -> rich.table.Table:
    widths = _widths(source, width)
    drawn = rich.table.Table(
        width=sum(widths) + 2 * (len(widths) - 1),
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
            width=widths[column],
            overflow="fold",
        )
    for row in source.rows:
        drawn.add_row(*map(_rich_text, row, widths))
    return drawn


def _rich_text(cell: Cell, width: int) -> rich.text.Text:
    width = max(width, 2)

    def at_slashes(word: re.Match[str]) -> str:
        return "\n".join(re.findall(f".{{1,{width}}}$|.{{1,{width - 1}}}/|.{{{width}}}", word[0]))

    # A path that is longer than its column breaks after a folder.
    text = rich.text.Text(re.sub(rf"\S{{{width + 1},}}", at_slashes, one_line(str(cell))))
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
    return QUOTED.sub(lambda quoted: _code(quoted[1]), sentence)


def _code(text: str) -> str:
    """Returns a code span, in which nothing becomes markup, a link or a mention."""
    if not text:
        return ""
    fence = "`" + max(re.findall("`+", text), key=len, default="")
    return f"{fence} {one_line(text)} {fence}"
