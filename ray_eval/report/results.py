"""Results and plans as tables that fit 100 columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report import explanations
from ray_eval.report.blocks import Block, Grid, Heading, Remark, interval, number, size
from ray_eval.report.warnings import doubts_about
from ray_eval.store.views import cut_of

_MOST_DOMAINS = 12

Row = Mapping[str, Any]
Read = Callable[[str, str], Sequence[Row]]
"""Gives a table's rows for an evaluation."""

_SKIPS = {
    "documents_skipped": "Empty documents skipped",
    "documents_broken": "Broken records skipped",
    "documents_excluded": "Documents left out by their ids",
    "documents_unselected": "Documents too short or not in the sample",
}
_HEADLINE = ("tokens", "perplexity", "95% interval", "bits/byte", "95% interval")


def results_report(results: Sequence[Row], read: Read, whole: bool = False) -> Iterator[Block]:
    """`whole` shows every detail, and each result's full record."""
    for title, first, rows in _side_by_side(results, whole):
        yield Heading(title)
        headline = ([_name(row), _short_id(row), *_headline(row)] for row in rows)
        yield Grid([first, "id", *_HEADLINE], headline, left=2)
        details = ("bits/tok", "bits/char", "word ppl", "nats/tok", "± SE", "iid SE")
        yield Grid([first, "engine", *details], map(_details, rows), left=2)
        if confident := [row for row in rows if row["temperatures"]]:
            yield from explanations.confidence_report(confident)
        for row in rows if whole or len(rows) == 1 else ():
            yield from _particulars(row, read, whole)
        if len(rows) > 1 and not whole and read("baselines", rows[0]["evaluation_id"]):
            yield Remark("`ray-eval show ID` sets a result among its baselines.")
        yield from map(Remark, dict.fromkeys(remark for row in rows for remark in _remarks(row)))
        for row in rows if whole else ():
            fields = ([name, "–" if value is None else str(value)] for name, value in row.items())
            yield Grid(["column", "value"], fields, left=2, folding=(1,))


def _side_by_side(rows: Sequence[Row], whole: bool) -> Iterator[tuple[str, str, Sequence[Row]]]:
    """Models under one protocol or, in a sweep, one model's protocols under their own labels."""
    if whole or len({row["model"] for row in rows}) >= len(set(map(cut_of, rows))):
        yield from ((title, "model", members) for title, members in _groups(rows))
        return
    sweeps: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        key = f"{row['corpus']} · {row['model']}", row["corpus_fingerprint"]
        sweeps.setdefault(key, []).append({**row, "model": cut_of(row)})
    yield from ((title, "protocol", members) for (title, _), members in sweeps.items())


def _particulars(row: Row, read: Read, whole: bool) -> Iterator[Block]:
    key = row["evaluation_id"]
    if len(domains := read("domains", key)) > 1:
        yield _domains(row, domains, None if whole else _MOST_DOMAINS)
    if row["temperatures"]:
        yield explanations.temperatures_grid(read("temperatures", key))
        yield explanations.costliest_grid(read("costliest_tokens", key))
    if baselines := read("baselines", key):
        yield from explanations.baselines_report(row, baselines)


def plan_report(plan: Sequence[Row]) -> Iterator[Block]:
    counts = "windows", "tokens", "tokens_to_score"
    for title, rows in _groups(plan):
        yield Heading(title)
        cells = ([_name(r), _short_id(r), _engine(r), *(f"{r[n]:,}" for n in counts)] for r in rows)
        yield Grid(["model", "id", "engine", "windows", "tokens", "to score"], cells, left=3)
    yield Remark(f"{sum(row['tokens_to_score'] for row in plan):,} tokens to score in all.")
    if stored := sum(row["bytes_to_store"] for row in plan):
        yield Remark(
            f"The reference's hidden states and head will add {size(stored)} to the store."
        )


def _groups(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Rows side by side only where the text and the way of cutting it are the same."""
    groups: dict[tuple[str, object], list[Row]] = {}
    for row in rows:
        title = f"{row['corpus']} · {cut_of(row)}"
        groups.setdefault((title, row.get("corpus_fingerprint")), []).append(row)
    return ((title, members) for (title, _), members in groups.items())


def _domains(result: Row, domains: Sequence[Row], most: int | None) -> Grid:
    largest = sorted(domains, key=lambda domain: -domain["tokens"])[:most]
    rows = [[d["domain"] or "(none)", f"{d['documents']:,}", *_headline(d)] for d in largest]
    if len(largest) < len(domains):
        rows.append([f"and {len(domains) - len(largest):,} more"])
    macro_ppl, macro_bpb = number(result["macro_ppl"], 2), number(result["macro_bpb"], 4)
    rows.append(["macro average", "", "", macro_ppl, "", macro_bpb])
    return Grid(["domain", "documents", *_HEADLINE], rows)


def _headline(row: Row) -> list[str]:
    return [f"{row['tokens']:,}", *interval(row, "ppl", 2), *interval(row, "bpb", 4)]


def _details(row: Row) -> list[str]:
    return [
        _name(row),
        _engine(row),
        number(row["bits_per_token"], 4),
        number(row["bpc"], 4),
        number(row["word_ppl"], 2),
        *(number(v, 4) for v in (row["nll"] / row["tokens"], row["nll_se"], row["nll_se_iid"])),
    ]


def _remarks(row: Row) -> Iterator[str]:
    if row["nll_se"] is None:
        yield "There is too little text for an interval."
    elif row["cluster_unit"] == "document":
        yield f"Intervals and SE are clustered by document ({row['clusters']:,})."
    else:
        yield f"Intervals and SE come from {row['clusters']} blocks, and speak of this text alone."
    yield from (f"{words}: {row[column]:,}." for column, words in _SKIPS.items() if row[column])
    yield from (f"{row['model']}: {doubt}" for doubt in doubts_about(row))
    if row["tokens_left_out"]:
        yield f"Tokens left out by the protocol or a cap: {row['tokens_left_out']:,}."
    if row["protocol"] == "paloma" and (
        row["domain_field"] or "domain_from" in row["corpus_options"]
    ):
        yield f"{row['model']}: macro average perplexity {number(row['macro_ppl'], 2)}."


def _name(row: Row) -> str:
    return str(row["model"])


def _short_id(row: Row) -> str:
    return str(row["evaluation_id"][:6])


def _engine(row: Row) -> str:
    return f"{row['engine']} {row['dtype']}"
