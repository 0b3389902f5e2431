"""The top of the page: what regressed, what failed, how the gates went, and who leads."""

import itertools

import polars as pl

from ray_eval.analysis.held_out import without_overlaps
from ray_eval.report import summary
from ray_eval.report.blocks import interval
from ray_eval.report.page.parts import Cell, Section, Table, bars, name, short
from ray_eval.report.page.selection import (
    MOST_BOARDS,
    MOST_MODELS,
    Board,
    Selection,
    grouped,
)
from ray_eval.report.warnings import doubts_about
from ray_eval.store.store import Row, is_sample
from ray_eval.store.views import cut_of, marks_of

_GATED = {
    "ppl_ratio": "perplexity ratio",
    "kld": "KLD",
    "top1_agreement": "top-1 agreement",
    "rms_dp": "RMS Δp",
}

_SIDES = "reference", "corpus"
_MOST_DOUBTS = 5
_OF_SAMPLES = "A sample's figures are estimates, and its intervals include the error from that."


def last_runs(selection: Selection) -> list[Row]:
    """Of each job, the newest first."""
    runs = selection.tables.runs.sort("started_at", descending=True)
    return runs.unique("job", keep="first", maintain_order=True).collect().to_dicts()


def standing_regressions(selection: Selection, changes: pl.DataFrame) -> list[Row]:
    """What each job's last run with any comparison found, and what each series' last step has."""
    jobs = selection.tables.runs.select("run_id", "job").collect()
    changes = changes.join(jobs, "run_id", "left", maintain_order="left")
    current = changes.filter(
        pl.col("listed_at") == pl.col("listed_at").max().over("evaluation_id", "model")
    )
    of_newest = current.join(
        selection.newest, ["evaluation_id", "model", "corpus"], "semi", maintain_order="left"
    )
    of_last_night = changes.filter(pl.col("run_id") == pl.col("run_id").max().over("job"))
    return summary.worst_of_each(
        pl.concat([of_last_night, of_newest]).filter("is_regression").to_dicts()
    )


def regressions(found: list[Row]) -> Section:
    headers = [name("model"), name("against"), Cell("perplexity")]
    rows = [
        [name(model, short(where)), name(against), Cell(rise, ends, "bad")]
        for model, where, against, rise, ends in summary.regression_cells(found[:MOST_MODELS])
    ]
    lead = "Rises that are beyond the set size and sure, allowing for all that the night compared."
    return Section("regressions", "Regressions", lead, _table("", headers, rows, len(found)))


def troubles(selection: Selection, runs: list[Row]) -> list[tuple[str, str, str]]:
    """Who, what became of it, and why."""
    ended = ("ok", "regressed", "gated")
    found = [
        (f"the run {run['run_id']}", run["status"], run["error"] or "It has no summary.")
        for run in runs
        if run["status"] not in ended and run["regressions"] is None
    ]
    outcomes = [
        row for run in runs for row in selection.rows("outcomes", run["run_id"]) if row["reason"]
    ]
    found += [(row["model"], row["outcome"], row["reason"]) for row in outcomes]
    return sorted(dict.fromkeys(found), key=lambda one: one[1] == "waiting")


def failures(found: list[tuple[str, str, str]]) -> Section:
    rows = [
        [
            name(who),
            Cell(what, style="name tight " + ("" if what == "waiting" else "bad")),
            Cell(why, style="name"),
        ]
        for who, what, why in found[:MOST_MODELS]
    ]
    lead = "From the last run of each job. The next one tries these again."
    table = _table("", [*map(name, ("model", "state", "why"))], rows, len(found))
    return Section("failures", "Not scored", lead, table)


def leaderboards(selection: Selection) -> Section:
    lead = (
        "By bits per byte, with 95% intervals. A tie (=) means that a paired test cannot tell a "
        "model from the first of its rank."
    )
    if more := len(selection.boards[MOST_BOARDS:]):
        lead += f" {more:,} more boards are in the view leaderboard."
    boards = [_board(board, selection) for board in selection.boards[:MOST_BOARDS]]
    return Section("leaderboard", "Leaderboard", lead, boards)


def _board(board: Board, selection: Selection) -> Table:
    labels = [selection.tokenizers[row["tokenizer_fingerprint"]] for row in board.rows]
    is_mixed = len(set(labels)) > 1
    rows = [
        [
            Cell(f"{row['rank'] or '–'}{'=' * row['is_tied']}", style="rank"),
            name(row["model"], short(", ".join(filter(None, [marks_of(row), *row["tags"]])))),
            Cell(*interval(row, "bpb", 4), style="strong"),
            bar,
            Cell(*interval(row, "ppl", 2)),
            *[Cell(label, style="faint")] * is_mixed,
        ]
        for row, bar, label in zip(board.rows, bars(board.rows, "bpb"), labels, strict=True)
    ]
    headers = [
        Cell(style="rank"),
        name("model"),
        Cell("bits/byte"),
        Cell(style="bar"),
        Cell("perplexity"),
    ]
    notes = ["Perplexities compare only within one tokenizer."] * is_mixed
    notes += [_OF_SAMPLES] * any(map(is_sample, board.rows))
    doubts = (f"{short(r['model'])}: {doubt}" for r in board.rows for doubt in doubts_about(r))
    notes += itertools.islice(doubts, _MOST_DOUBTS)
    notes += [f"{board.left_out:,} more are in the view leaderboard."] * bool(board.left_out)
    return Table(board.title, headers + [Cell("tokenizer")] * is_mixed, rows, " ".join(notes))


def gated(selection: Selection) -> list[Row]:
    """The last verdict on each candidate."""
    rows = selection.tables.comparisons.filter(pl.col("verdict").is_not_null()).sort("created_at")
    slot = ["reference", "candidate", "corpus", "protocol", "context", "stride", "engine", "dtype"]
    last = rows.unique(slot, keep="last", maintain_order=True).tail(MOST_MODELS).collect()
    return last.with_columns(
        is_earlier_text=pl.col("evaluation_id").is_in(selection.earlier)
    ).to_dicts()


def gates(comparisons: list[Row]) -> Section:
    headers = [name("candidate"), name("verdict"), *map(Cell, _GATED.values())]
    tables = [
        Table(
            f"Against {' · '.join(short(rows[0][n]) for n in _SIDES)} · {cut_of(rows[0])}",
            headers,
            [
                [
                    name(row["candidate"], marks_of(row)),
                    _verdict(row),
                    *(_against_limit(row, m) for m in _GATED),
                ]
                for row in sorted(rows, key=lambda row: row["kld"])
            ],
        )
        for rows in grouped(comparisons, lambda row: (row["reference"], row["corpus"], cut_of(row)))
    ]
    lead = "A candidate passes when each whole interval lies within its limit."
    return Section("gates", "Gates", lead, tables)


def _verdict(row: Row) -> Cell:
    unmet = {c["domain"] for c in row["checks"] if c["domain"] and c["verdict"] != "pass"}
    note = short(f"in {', '.join(sorted(unmet))}") if unmet else ""
    return Cell(row["verdict"], note, f"name tight strong {row['verdict']}")


def _against_limit(row: Row, measure: str) -> Cell:
    value, ends = interval(row, measure, 4)
    for check in (c for c in row["checks"] if c["measure"] == measure and not c["domain"]):
        sign = "≥" if measure == "top1_agreement" else "≤"
        return Cell(value, f"{ends}\nlimit {sign} {check['limit']:g}", check["verdict"])
    return Cell(value, f"{ends}\nno limit")


def overlaps(selection: Selection) -> Section:
    shown = [row for board in selection.boards[:MOST_BOARDS] for row in board.rows][:MOST_MODELS]
    rows = [
        [
            name(row["model"], marks_of(row)),
            name(row["corpus"], cut_of(row)),
            Cell(f"{row['documents'] - row['clean_documents']:,} of {row['documents']:,}"),
            *(Cell(*interval(row, measure, 4)) for measure in ("bpb", "clean_bpb")),
        ]
        for row in without_overlaps(selection.store, shown).drop_nulls("clean_documents").to_dicts()
    ]
    headers = [name("model"), name("corpus"), *map(Cell, ("flagged", "bits/byte", "without them"))]
    lead = "Results with and without the documents that repeat, or that the training text holds."
    return Section("overlaps", "Held out", lead, _table("", headers, rows, len(rows)))


def _table(title: str, headers: list[Cell], rows: list[list[Cell]], total: int) -> list[Table]:
    more = f"And {total - len(rows):,} more." if total > len(rows) else ""
    return [Table(title, headers, rows, more)] if rows else []
