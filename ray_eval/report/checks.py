"""Reports the rows of `ray-eval check` in the terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ray_eval.report.blocks import Block, Heading, Remark, table
from ray_eval.report.formats import number, size

Row = dict[str, Any]  # not the store's, since `ray-eval check` runs without polars

_HEADERS = "engine", "dtype", "path", "difference", "limit", "tokens/s", "memory", "status"
_FAULTS = "mismatch", "failed"


def has_passed(rows: Sequence[Row]) -> bool:
    statuses = {row["status"] for row in rows}
    return "ok" in statuses and statuses.isdisjoint(_FAULTS)


def check_report(rows: Sequence[Row]) -> Iterator[Block]:
    for model, of_model in groupby(rows, lambda row: row["model"]):
        yield from _model_report(model, list(of_model))
    yield Heading(_conclusion(rows))
    yield Remark(f"A difference is the root mean square, in nats a token, from {_yardstick(rows)}.")


def _model_report(model: str, rows: list[Row]) -> Iterator[Block]:
    yield Heading(f"{model} on {rows[0]['hardware']}")
    yield table(_HEADERS, map(_cells, rows), names=3, folding=(2,))
    fast_paths: dict[str, list[str]] = {}
    for row in rows:
        if row["fast_paths"]:
            fast_paths.setdefault(row["engine"], []).extend(row["fast_paths"])
    for engine, paths in fast_paths.items():
        yield Remark(f"On {engine} these were in use too: {', '.join(dict.fromkeys(paths))}.")
    for row in rows:
        if row["remark"]:
            yield Remark(f"{_engine(row)} in {row['dtype']}, {row['status']}: {row['remark']}")


def _conclusion(rows: Sequence[Row]) -> str:
    passed = sum(row["status"] == "ok" for row in rows)
    failed = sum(row["status"] in _FAULTS for row in rows)
    if failed:
        return f"{failed} of {passed + failed} checks failed. --json gives rows for a bug report."
    if not passed:
        return "No check could run."
    return f"All {passed} checks that could run agree with {rows[0]['yardstick']}."


def _yardstick(rows: Sequence[Row]) -> str:
    if rows[0]["yardstick"] == "Transformers":
        return "Transformers in float32"
    return "a plain pass of llama.cpp on the CPU"


def _engine(row: Row) -> str:
    return f"{row['engine']} × {row['devices']}" if row["devices"] > 1 else str(row["engine"])


def _cells(row: Row) -> list[str]:
    return [
        _engine(row),
        row["dtype"],
        row["path"],
        _scientific(row["difference"]),
        _scientific(row["limit"]),
        number(row["tokens_per_second"], 0),
        size(row["peak_bytes"]),
        row["status"].upper() if row["status"] in _FAULTS else row["status"],
    ]


def _scientific(value: float | None) -> str:
    return "–" if value is None else f"{value:.1e}"
