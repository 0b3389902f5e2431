"""What the last runs found: regressions, with the documents behind them, and failures."""

import math

import polars as pl

from ray_eval.analysis.answers import flipped, paired_questions
from ray_eval.analysis.compare import paired_spans
from ray_eval.core.errors import InputError
from ray_eval.report import summary
from ray_eval.report.blocks import number, one_line
from ray_eval.report.page.parts import (
    Case,
    Cell,
    Section,
    Table,
    counted,
    estimate,
    link_to_pair,
    model,
    name,
    short,
)
from ray_eval.report.page.selection import MOST_ROWS, Selection
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Row, is_task
from ray_eval.store.views import cut_of

MOST_CASES = 30
MOST_DOCUMENTS = 5


def last_runs(selection: Selection) -> list[Row]:
    """Of each job, the newest first."""
    runs = selection.tables.runs.sort("started_at", descending=True)
    return runs.unique("job", keep="first", maintain_order=True).collect().to_dicts()


def standing_regressions(selection: Selection) -> list[list[Row]]:
    """What each job's last run with any comparison found, and what each series' last step has."""
    jobs = selection.tables.runs.select("run_id", "job").collect()
    changes = selection.changes.join(jobs, "run_id", "left", maintain_order="left")
    changes = changes.with_columns(compared=pl.len().over("run_id"))
    current = changes.filter(
        pl.col("listed_at") == pl.col("listed_at").max().over("evaluation_id", "model")
    )
    of_newest = current.join(
        selection.newest, ["evaluation_id", "model", "corpus"], "semi", maintain_order="left"
    )
    of_last_night = changes.filter(pl.col("run_id") == pl.col("run_id").max().over("job"))
    flagged = pl.concat([of_last_night, of_newest]).filter("is_regression").to_dicts()
    return summary.by_result(summary.worst_of_each(flagged))


def regressions(found: list[list[Row]], selection: Selection) -> Section:
    lead = "Checkpoints that are worse than an earlier one or than the baseline."
    if more := len(found[MOST_CASES:]):
        lead += f" The table changes has {more:,} more."
    cases = [_case(rows, selection) for rows in found[:MOST_CASES]]
    return Section("regressions", "Regressions", lead, cases)


def _case(rows: list[Row], selection: Selection) -> Case:
    first = rows[0]
    result = selection.by_id.get(first["evaluation_id"], {})
    marks = {"is_earlier_text": result.get("is_earlier_text")}
    headers = [name("where"), name("against"), Cell("perplexity"), Cell("p, uncorrected")]
    headers += map(
        Cell, ["accuracy", "its p, two-sided", "now wrong", "now right"] * is_task(first)
    )
    return Case(
        model(first | marks, note=f"{first['corpus']} · {cut_of(first)}"),
        Cell("regression", style="fail"),
        _reason(rows),
        Table("", headers, list(map(_check, rows))),
        _evidence(rows, selection),
        link_to_pair(first, "model"),
    )


def _reason(rows: list[Row]) -> str:
    first, domains = rows[0], sum(not row["is_overall"] for row in rows)
    places = ["overall"] * first["is_overall"]
    places += [f"in {domains:,} domain{'s' * (domains > 1)}"] * bool(domains)
    least = first["min_change"]
    limit = "the job's min_change" if least is None else f"{100 * least:g}%"
    moved = f"Perplexity rose by more than {limit}"
    if is_task(first):
        moved += f" on the right answers, or accuracy fell by more than {limit} of the questions,"
    return (
        f"{moved} {' and '.join(places)}. That is significant after correcting for the run's "
        f"{first['compared']:,} comparison{'s' * (first['compared'] > 1)}."
    )


def _check(row: Row) -> list[Cell]:
    rise, ends = summary.rise_of(row)
    where = "overall" if row["is_overall"] else row["domain"] or "(none)"
    against = summary.AGAINST[row["against"]]
    cells = [
        name(where, style="strong" * row["is_overall"]),
        Cell(short(row["reference"]), against, "name", link=link_to_pair(row, "model")),
        Cell(rise, ends, "strong" if is_task(row) else "strong fail", row["ppl_ratio"]),
        _p_value(row["p_value"]),
    ]
    if is_task(row):
        flips = (counted(row[f"flipped_to_{way}"]) for way in ("wrong", "right"))
        cells += [estimate(row, "acc_delta"), _p_value(row["acc_p_value"]), *flips]
    return cells


def _p_value(p: float | None) -> Cell:
    return Cell("–" if p is None else "< 1e-15" if p < 1e-15 else f"{p:.2g}", value=p)


def _evidence(rows: list[Row], selection: Selection) -> list[Table]:
    """Against the first row's reference, in the places that regressed against that one."""
    ids = rows[0]["reference_id"], rows[0]["evaluation_id"]
    try:
        a, b = (selection.by_id[key] for key in ids)
        documents = paired_spans(Result.from_row(a), Result.from_row(b), selection.store).documents
    except (KeyError, InputError, StoreError):  # one has since been withdrawn or damaged
        return []
    if not rows[0]["is_overall"]:
        domains = [row["domain"] for row in rows if row["reference_id"] == ids[0]]
        documents = documents.filter(pl.col("domain").is_in(domains, nulls_equal=True))
    bits = (pl.col("nll") - pl.col("reference_nll")) / math.log(2)
    worst = documents.with_columns(bits=bits).filter(bits > 0).sort("bits", descending=True)
    cells = [
        [
            name(row["document_id"]),
            name(row["domain"] or "(none)"),
            counted(row["bytes"]),
            Cell(number(row["bits"], 1, "+"), "", "strong", row["bits"]),
        ]
        for row in worst.head(MOST_DOCUMENTS).to_dicts()
    ]
    headers = [name("document"), name("domain"), Cell("bytes"), Cell("bits added")]
    tables = [Table(f"Those that lost most against {short(a['model'])}", headers, cells)]
    if is_task(b):
        tables.append(lost_answers(paired_questions(*ids, documents, selection.store)))
    return [table for table in tables if table.rows]


def lost_answers(questions: pl.DataFrame) -> Table:
    lost = [one for one in flipped(questions) if not one["is_right"]][:MOST_DOCUMENTS]
    cells = [[name(one[n] or "–") for n in ("document_id", "answer", "picked")] for one in lost]
    headers = [name("question"), name("the answer"), name("picked now")]
    return Table("Questions that it now gets wrong", headers, cells)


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
            name(what, style="tight" if what == "waiting" else "tight fail"),
            Cell(one_line(why), style="name prose"),
        ]
        for who, what, why in found[:MOST_ROWS]
    ]
    lead = "From the last run of each job. The next one tries these again."
    more = f"And {len(found) - len(rows):,} more." * (len(found) > len(rows))
    table = Table("", [*map(name, ("model", "state", "why"))], rows, more)
    return Section("failures", "Not scored", lead, [table] * bool(rows))
