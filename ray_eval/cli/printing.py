"""What the commands write: tables or JSON on standard output, and a gate's files."""

import json
from collections.abc import Sequence
from pathlib import Path

from ray_eval.errors import InputError
from ray_eval.files import Location
from ray_eval.pipeline import Outcome
from ray_eval.report.blocks import Block, as_markdown, print_blocks
from ray_eval.report.comparisons import gate_report, overall_verdict
from ray_eval.report.junit import as_junit
from ray_eval.report.results import results_report
from ray_eval.store.store import Row, Store

_EXIT_STATUSES = {"pass": 0, "fail": 3, "inconclusive": 4}


def print_json(rows: Sequence[Row]) -> None:
    print(json.dumps(rows, indent=2, allow_nan=False, default=lambda moment: moment.isoformat()))


def print_results(rows: Sequence[Row], out: str, whole: bool = False) -> None:
    print_blocks(results_report(rows, Store(Location.parse(out)).rows, whole))


def print_gate(outcome: Outcome, out: str) -> None:
    print_blocks(_gate_report(outcome, out, verdict_first=False))


def print_way_back(out: str, table: str) -> None:
    files = json.dumps(f"{out.rstrip('/')}/{table}/**/*.parquet", ensure_ascii=False)
    print(f"\nRead it back with polars:\n  pl.scan_parquet({files}).collect()")


def write_checks(outcome: Outcome, out: str, markdown: Path | None, junit: Path | None) -> None:
    if markdown:
        _write(markdown, as_markdown(_gate_report(outcome, out, verdict_first=True)))
    if junit:
        _write(junit, as_junit(outcome.comparisons, outcome.failures.splitlines()))


def _gate_report(outcome: Outcome, out: str, verdict_first: bool) -> list[Block]:
    store = Store(Location.parse(out))
    return gate_report(outcome.comparisons, store, bool(outcome.failures), verdict_first)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Give another path.") from None


def exit_status(outcome: Outcome) -> int:
    return _EXIT_STATUSES[overall_verdict(outcome.comparisons)] if outcome.comparisons else 0
