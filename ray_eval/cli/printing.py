"""Writes the commands' output: tables or JSON on standard output, and a gate's files."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl
from pydantic_core import to_json
from rich.cells import cell_len

from ray_eval.analysis.gate import overall_verdict
from ray_eval.analysis.held_out import without_overlaps
from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.pipeline.conclusion import Conclusion
from ray_eval.report.blocks import Block, Remark, as_markdown, print_blocks
from ray_eval.report.comparisons import gate_report
from ray_eval.report.formats import one_line
from ray_eval.report.headlines import findings_on
from ray_eval.report.junit import as_junit
from ray_eval.report.overlaps import held_out_report, other_checks_report, overlap_report
from ray_eval.report.results import brief_report, results_report
from ray_eval.report.summary import first_findings, verdicts_report
from ray_eval.store import views
from ray_eval.store.columns import Record, Row
from ray_eval.store.index import indexed_results
from ray_eval.store.records import Result, ViewedResult
from ray_eval.store.store import Store
from ray_eval.store.suites import stored_suites

_NEWEST_STEPS = 10
_EXIT_STATUSES = {"pass": 0, "fail": 3, "inconclusive": 4}


def print_json(rows: Iterable[Row | Record]) -> None:
    plain = [row.to_row() if isinstance(row, Record) else row for row in rows]
    text = to_json(plain, indent=2, ensure_ascii=True, inf_nan_mode="null", bytes_mode="hex")
    print(text.decode())


def print_results(results: Sequence[Result], store: Store, whole: bool) -> None:
    blocks: list[Block] = []
    if not whole:
        index = indexed_results(store)
        blocks += findings_on(results, index, stored_suites(store), None, store)
    blocks += results_report(results, store.rows, whole)
    blocks += held_out_report(without_overlaps(store, results))
    print_blocks(blocks)


def print_run(ended: Conclusion, out: str) -> None:
    """Prints the findings, and the results of each series' newest steps."""
    shown = _newest_steps(ended.results)
    more = "`ray-eval show` has more measures"
    if len(shown) < len(ended.results):
        more += f", and {len(ended.results) - len(shown):,} results of earlier steps"
    print_blocks(
        [
            *ended.findings.leaderboards,
            *brief_report(shown),
            *held_out_report(without_overlaps(Store(Location.parse(out)), shown)),
            Remark(f"{more}."),
            *verdicts_report(ended.outcomes),
            *first_findings(ended.findings.regressions, "regression"),
        ]
    )


def _newest_steps(results: Sequence[Result]) -> list[Result]:
    steps: dict[str | None, set[int]] = {}
    for result in results:
        steps.setdefault(result.series, set()).add(result.step or 0)
    newest = {series: sorted(known)[-_NEWEST_STEPS:] for series, known in steps.items()}
    return [one for one in results if not one.series or (one.step or 0) in newest[one.series]]


def print_overlaps(overlaps: pl.DataFrame, out: str) -> None:
    store = Store(Location.parse(out))
    is_on_text = pl.col("text_fingerprint").is_in(overlaps["text_fingerprint"][:1].to_list())
    results = ViewedResult.from_frame(views.latest(indexed_results(store)).filter(is_on_text))
    held_out = held_out_report(without_overlaps(store, results))
    print_blocks([*overlap_report(overlaps), *held_out, *other_checks_report(overlaps, store)])


def print_frame(rows: pl.DataFrame) -> None:
    """Prints every row, as wide as it needs."""
    lines = [[_cell(value) for value in row] for row in (rows.columns, *rows.iter_rows())]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["─" * width for width in widths])
    for line in lines:
        cells = []
        for text, width, dtype in zip(line, widths, rows.dtypes, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if dtype.is_numeric() else text + padding)
        print("  ".join(cells).rstrip())


def _cell(value: object) -> str:
    if value is None:
        return "–"
    return f"{value:.6g}" if isinstance(value, float) else one_line(str(value))


def print_gate(ended: Conclusion, out: str) -> None:
    regressions = first_findings(ended.findings.regressions, "regression")
    print_blocks([*regressions, *_gate_report(ended, out, verdict_first=False)])


def print_how_to_read(out: str) -> None:
    files = json.dumps(f"{out.rstrip('/')}/results/**/*.parquet", ensure_ascii=False)
    print(f"\nRead it back with polars:\n  pl.scan_parquet({files}).collect()")


def write_verdicts(ended: Conclusion, out: str, markdown: Path | None, junit: Path | None) -> None:
    if markdown:
        write_file(markdown, as_markdown(_gate_report(ended, out, verdict_first=True)))
    if junit:
        write_file(junit, as_junit(ended.comparisons, ended.failures.splitlines()))


def _gate_report(ended: Conclusion, out: str, verdict_first: bool) -> list[Block]:
    store = Store(Location.parse(out))
    has_failures = bool(ended.failures)
    return gate_report(ended.comparisons, store, has_failures, verdict_first, ended.findings.choice)


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Give another path.") from None


def exit_status(ended: Conclusion) -> int:
    return _EXIT_STATUSES[overall_verdict(ended.comparisons)] if ended.comparisons else 0
