"""Writes the commands' output: tables or JSON on standard output, and a gate's files."""

import json
import shlex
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
from ray_eval.report.blocks import Block, Heading, Remark, quote
from ray_eval.report.drawing import as_markdown, print_blocks
from ray_eval.report.formats import one_line
from ray_eval.report.gates import (
    MEASURES_MEAN,
    candidate_report,
    gate_report,
    rankings_report,
)
from ray_eval.report.headlines import findings_on
from ray_eval.report.junit import as_junit
from ray_eval.report.overlaps import held_out_report, other_checks_report, overlap_report
from ray_eval.report.results import results_report
from ray_eval.report.runs import fits_in_tables, large_run_report, small_run_report
from ray_eval.report.stored.last_runs import last_gate, last_opening
from ray_eval.report.stored.selection import Selection
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.store import views
from ray_eval.store.columns import Record, Row
from ray_eval.store.index import indexed_results
from ray_eval.store.records import Comparison, Result, ViewedResult
from ray_eval.store.store import Store

_EXIT_STATUSES = {"pass": 0, "fail": 3, "inconclusive": 4}


def print_json(rows: Iterable[Row | Record]) -> None:
    plain = [row.to_row() if isinstance(row, Record) else row for row in rows]
    text = to_json(plain, indent=2, ensure_ascii=True, inf_nan_mode="null", bytes_mode="hex")
    print(text.decode())


def print_store(results: Sequence[Result], store: Store, out: str) -> None:
    """Opens as the page does, and then prints every result."""
    selection = Selection(store)
    opening = last_opening(selection)
    if not (opening or results):
        print(f"{out} has no finished evaluation yet.")
    print_blocks(
        [
            *filter(None, [opening]),
            *rankings_report(last_gate(selection), store),
            *findings_on(results, selection.index, selection.suites, None, store),
            *results_report(results, store.rows),
            *held_out_report(without_overlaps(store, results)),
        ]
    )


def print_model(results: Sequence[Result], verdicts: Sequence[Comparison], store: Store) -> None:
    blocks: list[Block] = []
    for comparison in verdicts:
        blocks += candidate_report(comparison, store)
    if verdicts:
        blocks.append(Remark(MEASURES_MEAN))
    blocks += results_report(results, store.rows, whole=True)
    blocks += held_out_report(without_overlaps(store, results))
    print_blocks(blocks)


def print_run(ended: Conclusion, out: str, is_following: bool) -> None:
    findings, results, outcomes = ended.findings, ended.results, ended.outcomes
    if not fits_in_tables(findings, results, outcomes):
        print_blocks([*large_run_report(findings, results, outcomes), _more("every result", out)])
        return
    held_out = held_out_report(without_overlaps(Store(Location.parse(out)), results))
    print_blocks([*small_run_report(findings, results), *held_out, _more("more measures", out)])
    if not is_following:
        files = json.dumps(f"{out.rstrip('/')}/results/**/*.parquet", ensure_ascii=False)
        print(f"\nRead it back with polars:\n  pl.scan_parquet({files}).collect()")


def _more(what: str, out: str, name: str = "") -> Remark:
    store = "" if out == DEFAULT_OUT else f" --out {quote(shlex.quote(out))}"
    return Remark(f"`ray-eval show{name}{store}` has {what}, and `ray-eval report` draws them.")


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
    more = _more("a candidate's domains and worst tokens", out, " NAME")
    print_blocks([*_answer(ended), more])


def write_verdicts(ended: Conclusion, out: str, markdown: Path | None, junit: Path | None) -> None:
    store = Store(Location.parse(out))
    if markdown:
        write_file(markdown, as_markdown([*_answer(ended), *gate_report(ended.comparisons, store)]))
    if junit:
        write_file(junit, as_junit(ended.comparisons, ended.failures.splitlines(), store))


def _answer(ended: Conclusion) -> list[Block]:
    verdict = overall_verdict(ended.comparisons)
    if ended.failures:
        verdict = "none, since not all was scored"
    elif len({one.verdict for one in ended.comparisons if one.verdict}) > 1:
        verdict += ", which is the worst of these"
    return [*filter(None, [ended.findings.opening]), Heading(f"Verdict: {verdict}")]


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Give another path.") from None


def exit_status(ended: Conclusion) -> int:
    return _EXIT_STATUSES[overall_verdict(ended.comparisons)] if ended.comparisons else 0
