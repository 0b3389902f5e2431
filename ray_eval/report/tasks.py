"""Tasks in the terminal: their results, and the answers that flipped between two models."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report.blocks import Block, Grid, Remark, number
from ray_eval.store.views import marked

Row = Mapping[str, Any]

_FLIPS_SHOWN = 5  # each way
_LONGEST_TEXT = 60
_MOST_DOMAINS = 12
_HEADERS = "accuracy", "95% interval", "normalized", "answer share", "answer bits/byte"


def task_report(rows: Sequence[Row], domains: Sequence[Row], whole: bool) -> Iterator[Block]:
    """Of results on one task. `domains` are those of a lone result."""
    cells = ([marked(r["model"], r), r["evaluation_id"][:6], *_measures(r)] for r in rows)
    yield Grid(["model", "id", *_HEADERS], cells, left=2)
    if len(domains) > 1:
        largest = sorted(domains, key=lambda d: -d["questions"])[: None if whole else _MOST_DOMAINS]
        listed = [[d["domain"] or "(none)", f"{d['questions']:,}", *_measures(d)] for d in largest]
        rest = len(domains) - len(largest)
        yield Grid(
            ["domain", "questions", *_HEADERS], listed + [[f"and {rest:,} more"]] * bool(rest)
        )
    most = max(rows, key=lambda row: row["questions"])
    if most["chance"]:
        yield Remark(f"{most['questions']:,} questions. Guessing would get {most['chance']:.1%}.")
    else:
        yield Remark(
            f"{most['questions']:,} endings. Perplexity of an ending:" + _perplexities(rows)
        )


def flips_report(comparison: Row, flips: Sequence[Row]) -> Iterator[Block]:
    yield Remark(
        f"Accuracy goes from {comparison['reference_acc']:.2%} to {comparison['acc']:.2%}: "
        f"{comparison['flipped_to_right']:,} answers became right, and "
        f"{comparison['flipped_to_wrong']:,} wrong."
    )
    ways = ([one for one in flips if one["is_right"] == way] for way in (False, True))
    if shown := [one for way in ways for one in way[:_FLIPS_SHOWN]]:
        cells = (
            [one["document_id"], "right" if one["is_right"] else "wrong", *_choices(one)]
            for one in shown
        )
        yield Grid(["question", "now", "the answer", "the wrong choice"], cells, 4, (0, 2, 3))


def points(value: float) -> str:
    return f"{100 * value:+.2f} points"


def _measures(row: Row) -> list[str]:
    ends = f"{row['acc_low']:.1%} – {row['acc_high']:.1%}"
    shares = f"{row['acc_norm']:.2%}", f"{row['answer_share']:.2%}"
    return [f"{row['acc']:.2%}", ends, *shares, number(row["answer_bpb"], 4)]


def _perplexities(rows: Sequence[Row]) -> str:
    return " " + ", ".join(number(row["answer_ppl"], 2) for row in rows) + "."


def _choices(flip: Row) -> list[str]:
    texts = flip["answer"], flip["reference_picked" if flip["is_right"] else "picked"] or "–"
    return [text if len(text) <= _LONGEST_TEXT else f"…{text[-_LONGEST_TEXT:]}" for text in texts]
