"""The gates' verdicts, each with the checks that decided it and the documents behind those."""

import polars as pl

from ray_eval.analysis.answers import questions_in
from ray_eval.core.errors import visible
from ray_eval.report.comparisons import check_cells, label, text_needed
from ray_eval.report.measures import MEASURES
from ray_eval.report.page.parts import (
    Case,
    Cell,
    Part,
    Section,
    Table,
    counted,
    estimate,
    link_to_pair,
    model,
    name,
    short,
)
from ray_eval.report.page.runs import MOST_CASES, MOST_DOCUMENTS, lost_answers
from ray_eval.report.page.selection import MOST_ROWS, Selection, grouped
from ray_eval.store.store import Row, Store, is_task
from ray_eval.store.views import cut_of

_SHOWN = "acc_delta", "ppl_ratio", "kld", "top1_agreement", "rms_dp"
_WORST_FIRST = "fail", "inconclusive", "pass"
_CHARACTERS_BEFORE = 60
# What each document adds to the harm that a check measures.
_HARM = {
    "ppl_ratio": pl.col("nll") - pl.col("reference_nll"),
    "kld": pl.col("kld") * pl.col("tokens"),
    "top1_agreement": (1 - pl.col("top1_agreement")) * pl.col("tokens"),
}


def gated(selection: Selection) -> list[Row]:
    """The last verdict on each candidate."""
    rows = selection.tables.comparisons.filter(pl.col("verdict").is_not_null()).sort("created_at")
    slot = ["reference", "candidate", "corpus", "protocol", "context", "stride", "engine", "dtype"]
    last = rows.unique(slot, keep="last", maintain_order=True).tail(MOST_ROWS).collect()
    earlier = [key for key, row in selection.by_id.items() if row["is_earlier_text"]]
    return last.with_columns(is_earlier_text=pl.col("evaluation_id").is_in(earlier)).to_dicts()


def gates(comparisons: list[Row], store: Store) -> Section:
    newest_first = comparisons[::-1]
    ordered = sorted(newest_first, key=lambda row: _WORST_FIRST.index(row["verdict"]))
    parts: list[Part] = [_case(row, store) for row in ordered[:MOST_CASES]]
    together = grouped(comparisons, lambda row: (row["reference"], row["corpus"], cut_of(row)))
    parts += (_ranking(rows) for rows in together if len(rows) > 1 or len(ordered) > MOST_CASES)
    lead = "A candidate passes when each whole 95% interval lies within its limit."
    return Section("gates", "Gates", lead, parts)


def _ranking(rows: list[Row]) -> Table:
    first, measures = rows[0], [one for one in _SHOWN if rows[0][one] is not None]
    cells = [
        [_candidate(row), _verdict(row), *(estimate(row, measure) for measure in measures)]
        for row in sorted(rows, key=lambda row: row["kld"])
    ]
    headers = [name("candidate"), name("verdict"), *(Cell(MEASURES[one][0]) for one in measures)]
    return Table(f"All against {_sides(first)}", headers, cells)


def _sides(row: Row) -> str:
    return f"{short(row['reference'])} · {short(row['corpus'])} · {cut_of(row)}"


def _candidate(row: Row, *notes: str) -> Cell:
    unlike = label(row).removeprefix(row["candidate"]).strip(" ()")
    return model(row, "candidate", ", ".join(filter(None, [unlike, *notes])))


def _verdict(row: Row) -> Cell:
    domains = {check["domain"] for check in _deciding(row)}
    is_local = row["verdict"] != "pass" and domains and None not in domains
    note = f"in {', '.join(sorted(domains))}" if is_local else ""
    return name(row["verdict"], note, f"strong {row['verdict']}")


def _deciding(row: Row) -> list[Row]:
    return [check for check in row["checks"] if check["verdict"] == row["verdict"]]


def _case(row: Row, store: Store) -> Case:
    checks = sorted(row["checks"], key=lambda check: _WORST_FIRST.index(check["verdict"]))
    shown = [check for check in checks if check["domain"] is None or check["verdict"] != "pass"]
    evidence = [_documents(row, store), _tokens(row, store)]
    evidence += [lost_answers(questions_in(row, store))] if is_task(row) else []
    evidence += [_checks("Domains that passed", [c for c in checks if c not in shown])]
    evidence += [_measures(row)]
    return Case(
        _candidate(row, f"against {_sides(row)}"),
        Cell(row["verdict"], style=row["verdict"]),
        " ".join([_reason(row), *row["notes"]]),
        _checks("", shown),
        [table for table in evidence if table.rows],
        link_to_pair(row, "candidate"),
    )


def _reason(row: Row) -> str:
    if not row["checks"]:
        return "The gate has no limit, so nothing has passed."
    if row["verdict"] == "pass":
        return "Every interval lies within its limit."
    first, *others = _deciding(row)
    _, measure, value, limit, _ = check_cells(first)
    where = f"in {short(first['domain'])}" if first["domain"] else "overall"
    more = f" So does {len(others)} more check." if len(others) == 1 else ""
    more = f" So do {len(others):,} more checks." if len(others) > 1 else more
    told = f"The {measure} {where}, {value},"
    if row["verdict"] == "fail":
        return f"{told} lies wholly outside its limit of {limit}.{more}"
    return f"{told} leaves it open whether the limit of {limit} is met.{more} {text_needed(row)}"


def _checks(title: str, checks: list[Row]) -> Table:
    def cells(check: Row) -> list[Cell]:
        _, measure, _, limit, verdict = check_cells(check)
        own = check["measure"]
        ends = {own: check["value"], f"{own}_low": check["low"], f"{own}_high": check["high"]}
        return [
            name(check["domain"] or "overall"),
            name(verdict, style=f"strong {verdict}"),
            name(measure),
            estimate(ends, own),
            Cell(limit, value=check["limit"]),
        ]

    headers = [*map(name, ("where", "verdict", "measure")), Cell("estimate"), Cell("limit")]
    return Table(title, headers, list(map(cells, checks[:MOST_ROWS])))


def _in_question(row: Row) -> tuple[pl.Expr, str, str]:
    """The text of the first check that decided the verdict, words for that, and its measure."""
    unmet = _deciding(row) if row["verdict"] != "pass" else []
    domain, measure = (unmet[0]["domain"], unmet[0]["measure"]) if unmet else (None, "kld")
    if not domain:
        return pl.lit(True), "", measure
    return pl.col("domain").fill_null("(none)") == domain, f" in {short(domain)}", measure


def _documents(row: Row, store: Store) -> Table:
    is_wanted, where, measure = _in_question(row)
    measure = measure if measure in _HARM else "ppl_ratio"
    documents = store.read_table("comparison_documents", row["comparison_id"]).filter(is_wanted)
    worst = documents.sort(_HARM[measure], descending=True, nulls_last=True).head(MOST_DOCUMENTS)
    cells = [
        [
            name(one["document_id"], one["domain"] or ""),
            counted(one["tokens"]),
            *(estimate(one, shown) for shown in _HARM),
        ]
        for one in worst.to_dicts()
    ]
    headers = [name("document"), Cell("tokens"), *(Cell(MEASURES[one][0]) for one in _HARM)]
    return Table(
        f"Documents{where} that do most harm to the {MEASURES[measure][0]}", headers, cells
    )


def _tokens(row: Row, store: Store) -> Table:
    is_wanted, where, _ = _in_question(row)
    tokens = store.read_table("worst_tokens", row["comparison_id"])
    cells = [
        [
            name(one["document_id"]),
            name(one["text_before"][-_CHARACTERS_BEFORE:], style="code prose"),
            *(
                name(visible(one[n]), style="code tight")
                for n in ("token", "reference_top_token", "top_token")
            ),
            estimate(one, "kld"),
        ]
        for one in tokens.filter(is_wanted, pl.col("kld") > 0).head(MOST_DOCUMENTS).to_dicts()
    ]
    headers = "document", "after", "token", "reference expects", "candidate expects"
    return Table(f"Tokens{where} with the largest KLD", [*map(name, headers), Cell("KLD")], cells)


def _measures(row: Row) -> Table:
    known = (measure for measure in MEASURES if row[measure] is not None)
    cells = [[name(MEASURES[measure][0]), estimate(row, measure)] for measure in known]
    return Table("Every measure, on all the text", [name("measure"), Cell("estimate")], cells)
