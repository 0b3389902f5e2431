"""What the commands write: tables or JSON on standard output, and a gate's files."""

import json
from collections.abc import Sequence
from pathlib import Path

import polars as pl
from pydantic_core import to_json
from rich.cells import cell_len

from ray_eval.analysis.boards import boards_of
from ray_eval.analysis.held_out import without_overlaps
from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.pipeline.conclusion import Conclusion
from ray_eval.report.blocks import Block, Remark, as_markdown, one_line, print_blocks
from ray_eval.report.comparisons import gate_report, overall_verdict
from ray_eval.report.findings import finding
from ray_eval.report.junit import as_junit
from ray_eval.report.overlaps import held_out_report, other_checks_report, overlap_report
from ray_eval.report.results import brief_report, results_report
from ray_eval.report.summary import regressions_report
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row, Store

_STEPS_SHOWN, _FINDINGS_SHOWN = 10, 12
_EXIT_STATUSES = {"pass": 0, "fail": 3, "inconclusive": 4}


def print_json(rows: Sequence[Row]) -> None:
    print(
        to_json(rows, indent=2, ensure_ascii=True, inf_nan_mode="null", bytes_mode="hex").decode()
    )


def print_results(rows: Sequence[Row], out: str, whole: bool = False) -> None:
    store = Store(Location.parse(out))
    held_out = held_out_report(without_overlaps(store, rows))
    findings = [] if whole else _findings(rows, store)
    print_blocks([*findings, *results_report(rows, store.rows, whole), *held_out])


def print_newest(rows: Sequence[Row], out: str) -> None:
    """A fleet's whole past would bury the night's news."""
    steps: dict[str | None, set[int]] = {}
    for row in rows:
        steps.setdefault(row["series"], set()).add(row["step"] or 0)
    oldest = {series: sorted(known)[-_STEPS_SHOWN:][0] for series, known in steps.items()}
    shown = [r for r in rows if not r["series"] or (r["step"] or 0) >= oldest[r["series"]]]
    store = Store(Location.parse(out))
    held_out = held_out_report(without_overlaps(store, shown))
    older = f", and {len(rows) - len(shown):,} results of earlier steps" * (len(shown) < len(rows))
    more = Remark(f"`ray-eval show` has more measures{older}.")
    print_blocks([*_findings(rows, store), *brief_report(shown), *held_out, more])


def _findings(rows: Sequence[Row], store: Store) -> list[Block]:
    """Among these results: of the first leaderboard, and of the others that have several models."""
    names = ["evaluation_id", "model", "corpus"]
    own = pl.DataFrame([[row[name] for name in names] for row in rows], names, orient="row")
    boards = boards_of(indexed_results(store).join(own, names, "semi", maintain_order="left"))
    told = boards[:1] + [board for board in boards[1:] if len(board.rows) > 1]
    return [Remark(" ".join(finding(board, boards, store))) for board in told[:_FINDINGS_SHOWN]]


def print_overlaps(found: pl.DataFrame, out: str) -> None:
    store = Store(Location.parse(out))
    results = views.latest(indexed_results(store))
    own = results.filter(pl.col("text_fingerprint").is_in(found["text_fingerprint"][:1].to_list()))
    held_out = held_out_report(without_overlaps(store, own.to_dicts()))
    print_blocks([*overlap_report(found), *held_out, *other_checks_report(found, store)])


def print_regressions(ended: Conclusion) -> None:
    if ended.regressions:
        print()
        print_blocks(regressions_report([one.to_row() for one in ended.regressions]))


def print_frame(rows: pl.DataFrame) -> None:
    """Whole, and as wide as it needs."""

    def cell(value: object) -> str:
        return "–" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    lines = [[one_line(cell(value)) for value in row] for row in (rows.columns, *rows.iter_rows())]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["─" * width for width in widths])
    for line in lines:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        cells = zip(line, gaps, rows.dtypes, strict=True)
        print("  ".join(g + t if kind.is_numeric() else t + g for t, g, kind in cells).rstrip())


def print_gate(ended: Conclusion, out: str) -> None:
    print_blocks(_gate_report(ended, out, verdict_first=False))


def print_way_back(out: str, table: str) -> None:
    files = json.dumps(f"{out.rstrip('/')}/{table}/**/*.parquet", ensure_ascii=False)
    print(f"\nRead it back with polars:\n  pl.scan_parquet({files}).collect()")


def write_checks(ended: Conclusion, out: str, markdown: Path | None, junit: Path | None) -> None:
    if markdown:
        write_file(markdown, as_markdown(_gate_report(ended, out, verdict_first=True)))
    if junit:
        write_file(
            junit,
            as_junit([one.to_row() for one in ended.comparisons], ended.failures.splitlines()),
        )


def _gate_report(ended: Conclusion, out: str, verdict_first: bool) -> list[Block]:
    store = Store(Location.parse(out))
    return gate_report(
        [one.to_row() for one in ended.comparisons], store, bool(ended.failures), verdict_first
    )


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Give another path.") from None


def exit_status(ended: Conclusion) -> int:
    return (
        _EXIT_STATUSES[overall_verdict([one.to_row() for one in ended.comparisons])]
        if ended.comparisons
        else 0
    )
