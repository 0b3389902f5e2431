"""Shows a question or a chat as the model sees it, with the scored part in brackets."""

import os
import re
from collections.abc import Iterator, Sequence

from ray_eval.report.blocks import Block, Cell, Remark, quote, table
from ray_eval.report.formats import short
from ray_eval.store.columns import Row

_MARKS = "⟦⟧↵␣"
_UNSEEN_SPACES = re.compile(r"(?<![^\n]) +| +(?![^\n])| {2,}")  # at a line's ends, or several


def previews_report(rows: Sequence[Row]) -> Iterator[Block]:
    """Shows each way in which the models of one corpus read its first document."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row["preview"]:
            groups.setdefault(repr(row["preview"]), []).append(row)
    for first, *others in groups.values():
        preview = first["preview"]
        answer = preview["answer"]
        subject = "Document" if answer is None else "Question"
        subject += f" {quote(short(preview['document_id']))}"
        if not preview["is_whole"]:
            subject += ", in its first window," if answer is None else ", cut to the context,"
        readers = f"{quote(short(first['model']))} sees"
        if others:
            readers = f"{quote(short(first['model']))} and {len(others):,} more see"
        yield Remark(f"{subject} as {readers} it:")

        windows = [_marked(runs) for runs in preview["windows"]]
        right = windows[answer or 0]
        lines = [[_cell(line)] for line in right.split("\n")]
        yield table([Cell("⟦ ⟧ is scored, ↵ is a line end, ␣ is a space", is_name=True)], lines)
        if len(windows) > 1:
            choices = _choices(windows, answer)
            yield table(["choice", "how it ends"], choices, names=2, folding=(1,))


def _choices(windows: list[str], answer: int) -> Iterator[list[str | Cell]]:
    """Yields each choice from the word at which they differ, or else from its scored part."""
    shared = os.path.commonprefix(windows)  # noqa: RUF071 (not paths)
    start = shared.index("⟦") if "⟦" in shared else max(map(shared.rfind, " \n")) + 1
    for number, window in enumerate(windows):
        label = f"{number + 1}, right" if number == answer else str(number + 1)
        for line in ("…" + window[start:] if start else window).split("\n"):
            yield [label, _cell(line)]
            label = ""


def _marked(runs: list[Row]) -> str:
    """Returns a window's text with its marks. Each line closes its own brackets."""
    marked = ""
    for run in runs:
        text = "".join(map(_visible, run["text"]))
        text = _UNSEEN_SPACES.sub(lambda spaces: "␣" * len(spaces[0]), text).replace("\n", "↵\n")
        marked += re.sub(".+", r"⟦\g<0>⟧", text) if run["is_scored"] else text
    return marked.removesuffix("\n")


def _visible(character: str) -> str:
    is_plain = character == "\n" or (character.isprintable() and character not in _MARKS)
    return character if is_plain else f"<U+{ord(character):04X}>"


def _cell(line: str) -> Cell:
    return Cell(line, is_name=True, highlight="⟦.*?⟧")
