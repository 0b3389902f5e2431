"""The rows of `ray-eval check`, for the terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ray_eval.report.blocks import Block, Grid, Heading, Remark, number, size

_HEADERS = "engine", "dtype", "path", "difference", "limit", "tokens/s", "memory", "status"
_FAULTS = "mismatch", "failed"


def has_passed(rows: Sequence[dict[str, Any]]) -> bool:
    statuses = {row["status"] for row in rows}
    return "ok" in statuses and statuses.isdisjoint(_FAULTS)


def check_report(rows: Sequence[dict[str, Any]]) -> Iterator[Block]:
    for model, own in groupby(rows, lambda row: row["model"]):
        listed = list(own)
        yield Heading(f"{model} on {listed[0]['hardware']}")
        yield Grid(_HEADERS, map(_cells, listed), left=3, folding=(2,))
        for engine in dict.fromkeys(row["engine"] for row in listed if row["fast_paths"]):
            used = (path for row in listed if row["engine"] == engine for path in row["fast_paths"])
            yield Remark(f"On {engine} these were in use too: {', '.join(dict.fromkeys(used))}.")
        for row in (row for row in listed if row["remark"]):
            yield Remark(f"{_engine(row)} in {row['dtype']}, {row['status']}: {row['remark']}")
    yield Heading(_finding(rows))
    yield Remark(
        "A difference is the root mean square, in nats a token, from Transformers in float32."
    )


def _finding(rows: Sequence[dict[str, Any]]) -> str:
    right = sum(row["status"] == "ok" for row in rows)
    faults = sum(row["status"] in _FAULTS for row in rows)
    if faults:
        return f"{faults} of {right + faults} checks failed. --json gives rows for a bug report."
    if not right:
        return "No check could run."
    return f"All {right} checks that could run agree with Transformers."


def _engine(row: dict[str, Any]) -> str:
    return f"{row['engine']} × {row['devices']}" if row["devices"] > 1 else str(row["engine"])


def _cells(row: dict[str, Any]) -> list[str]:
    figures = ("–" if row[name] is None else f"{row[name]:.1e}" for name in ("difference", "limit"))
    speed, memory = number(row["tokens_per_second"], 0), size(row["peak_bytes"])
    status = row["status"].upper() if row["status"] in _FAULTS else row["status"]
    return [_engine(row), row["dtype"], row["path"], *figures, speed, memory, status]
