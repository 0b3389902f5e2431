"""Results and plans as tables that fit 100 columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report.blocks import Block, Grid, Heading, Remark, number, size

_MOST_DOMAINS = 12

Row = Mapping[str, Any]

_SKIPS = {
    "documents_skipped": "Empty documents skipped",
    "documents_broken": "Broken records skipped",
    "documents_excluded": "Documents left out by their ids",
    "documents_unselected": "Documents too short or not in the sample",
}
_HEADLINE = ("tokens", "perplexity", "95% interval", "bits/byte", "95% interval")


def results_report(
    results: Sequence[Row], domains: Iterable[Row], whole: bool = False
) -> Iterator[Block]:
    """`whole` shows every domain, and each result's full record."""
    by_evaluation: dict[str, list[Row]] = {}
    for domain in domains:
        by_evaluation.setdefault(domain["evaluation_id"], []).append(domain)

    for title, rows in _groups(results):
        yield Heading(title)
        headline = ([_name(row), _short_id(row), *_headline(row)] for row in rows)
        yield Grid(["model", "id", *_HEADLINE], headline, left=2)
        details = ("bits/tok", "bits/char", "word ppl", "nats/tok", "± SE", "iid SE")
        yield Grid(["model", "engine", *details], map(_details, rows), left=2)
        for row in rows:
            own = by_evaluation.get(row["evaluation_id"], [])
            if len(own) > 1 and (whole or len(rows) == 1):
                yield _domains(row, own, None if whole else _MOST_DOMAINS)
        yield from map(Remark, dict.fromkeys(remark for row in rows for remark in _remarks(row)))
        for row in rows if whole else ():
            fields = ([name, "–" if value is None else str(value)] for name, value in row.items())
            yield Grid(["column", "value"], fields, left=2, folding=(1,))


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
        settings = (n for n in ("context", "stride", "max_documents", "max_windows") if row.get(n))
        title = f"{row['corpus']} · {row['protocol']}"
        title += "".join(f", {name.replace('_', ' ')} {row[name]}" for name in settings)
        groups.setdefault((title, row.get("corpus_fingerprint")), []).append(row)
    return ((title, members) for (title, _), members in groups.items())


def _domains(result: Row, domains: list[Row], most: int | None) -> Grid:
    largest = sorted(domains, key=lambda domain: -domain["tokens"])[:most]
    rows = [[d["domain"] or "(none)", f"{d['documents']:,}", *_headline(d)] for d in largest]
    if len(largest) < len(domains):
        rows.append([f"and {len(domains) - len(largest):,} more"])
    macro_ppl, macro_bpb = number(result["macro_ppl"], 2), number(result["macro_bpb"], 4)
    rows.append(["macro average", "", "", macro_ppl, "", macro_bpb])
    return Grid(["domain", "documents", *_HEADLINE], rows)


def _headline(row: Row) -> list[str]:
    cells = [f"{row['tokens']:,}"]
    for measure, digits in ("ppl", 2), ("bpb", 4):
        low, high = (number(row[f"{measure}_{end}"], digits) for end in ("low", "high"))
        cells += [number(row[measure], digits), "–" if low == "–" else f"{low} – {high}"]
    return cells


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
