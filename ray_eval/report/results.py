"""Results as tables that fit 100 columns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report import explanations
from ray_eval.report.blocks import Block, Grid, Heading, Remark, interval, number, size
from ray_eval.report.tasks import task_report
from ray_eval.report.warnings import doubts_about
from ray_eval.store.forgetting import Forgotten
from ray_eval.store.records import Result
from ray_eval.store.store import is_sample, is_task
from ray_eval.store.views import cut_of, marked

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


def brief_report(results: Sequence[Row]) -> Iterator[Block]:
    """One table for each text."""
    for title, first, rows in _side_by_side([row for row in results if not is_task(row)], False):
        yield from _scores(title, first, rows)
        yield from _remarks_on(rows)
    yield from _of_tasks(results, lambda *_: (), False)


def results_report(results: Sequence[Row], read: Read, whole: bool = False) -> Iterator[Block]:
    """`whole` shows every detail, and each result's full record."""
    yield from _of_texts([row for row in results if whole or not is_task(row)], read, whole)
    yield from _of_tasks(results, read, whole)


def _of_tasks(results: Sequence[Row], read: Read, whole: bool) -> Iterator[Block]:
    tasks: dict[object, list[Row]] = {}
    for row in filter(is_task, results):
        context = row["questions_truncated"] and row["context"]
        tasks.setdefault((row["corpus"], row["corpus_fingerprint"], context), []).append(row)
    for rows in tasks.values():
        yield Heading(rows[0]["corpus"])
        domains = read("task_domains", rows[0]["evaluation_id"]) if len(rows) == 1 else ()
        yield from task_report(rows, domains, whole)
        yield from map(Remark, dict.fromkeys(one for row in rows for one in _left_out(row)))


def _of_texts(results: Sequence[Row], read: Read, whole: bool) -> Iterator[Block]:
    for title, first, rows in _side_by_side(results, whole):
        yield from _scores(title, first, rows)
        if samples := list(filter(is_sample, rows)):
            yield from _samples(first, samples)
        details = ("bits/tok", "bits/char", "word ppl", "nats/tok", "± SE", "iid SE")
        yield Grid([first, "engine", *details], map(_details, rows), left=2)
        if confident := [row for row in rows if row["temperatures"]]:
            yield from explanations.confidence_report(confident)
        for row in rows if whole or len(rows) == 1 else ():
            yield from _particulars(row, read, whole)
        if len(rows) > 1 and not whole and read("baselines", rows[0]["evaluation_id"]):
            yield Remark("`ray-eval show ID` sets a result among its baselines.")
        yield from _remarks_on(rows)
        for row in rows if whole else ():
            fields = ([name, "–" if value is None else str(value)] for name, value in row.items())
            yield Grid(["column", "value"], fields, left=2, folding=(1,))


def _scores(title: str, first: str, rows: Sequence[Row]) -> Iterator[Block]:
    yield Heading(title)
    cells = ([_name(row), short_id(row), *_headline(row)] for row in rows)
    yield Grid([first, "id", *_HEADLINE], cells, left=2)


def _remarks_on(rows: Sequence[Row]) -> Iterator[Block]:
    if len({row["tokenizer_fingerprint"] for row in rows}) > 1:
        yield Remark("Their tokenizers differ, so compare bits per byte, and not perplexities.")
    yield from map(Remark, dict.fromkeys(remark for row in rows for remark in _remarks(row)))


def _side_by_side(rows: Sequence[Row], whole: bool) -> Iterator[tuple[str, str, Sequence[Row]]]:
    """Models under one protocol or, in a sweep, one model's protocols under their own labels."""
    if whole or len({row["model"] for row in rows}) >= len(set(map(cut_of, rows))):
        yield from ((title, "model", members) for title, members in by_text(rows))
        return
    sweeps: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        key = f"{row['corpus']} · {row['model']}", row["corpus_fingerprint"]
        sweeps.setdefault(key, []).append({**row, "model": cut_of(row)})
    yield from ((title, "protocol", members) for (title, _), members in sweeps.items())


def _samples(first: str, rows: Sequence[Row]) -> Iterator[Block]:
    cells = (
        [
            row["model"],
            ", ".join(key[:6] for key in row["control_ids"]) or "none",
            f"{row['documents']:,}",
            number(row["ppl"], 2),
            interval({**row, "ppl_corpus": row["ppl"]}, "ppl_corpus", 2)[1],
        ]
        for row in rows
    )
    headers = first, "control variates", "documents", "perplexity", "of the whole corpus (95%)"
    yield Grid(headers, cells, left=2)


def _particulars(row: Row, read: Read, whole: bool) -> Iterator[Block]:
    key = row["evaluation_id"]
    if len(domains := read("domains", key)) > 1:
        yield _domains(row, domains, None if whole else _MOST_DOMAINS)
    if row["temperatures"]:
        yield explanations.temperatures_grid(read("temperatures", key))
        yield explanations.costliest_grid(read("costliest_tokens", key))
    if baselines := read("baselines", key):
        yield from explanations.baselines_report(row, baselines)


def forgotten_report(gone: Forgotten, is_dry: bool) -> Iterator[Block]:
    cells = (
        [
            _name(r),
            r["corpus"],
            cut_of(r),
            short_id(r) + " *" * (r["evaluation_id"] in gone.renamed),
        ]
        for r in gone.results
    )
    yield Grid(["model", "corpus", "protocol", "id"], cells, left=4, folding=(0, 1, 2))
    yield Remark(
        f"{'Would remove' if is_dry else 'Removed'} {len(gone.results):,} result(s), "
        f"{gone.comparisons:,} comparison(s) and {gone.changes:,} change(s): {size(gone.size)}."
    )
    if gone.renamed:
        yield Remark("A * marks one that stays under another name. Give its id to remove it too.")


def by_text(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Rows side by side only where the text and the way of cutting it are the same."""
    groups: dict[tuple[str, object], list[Row]] = {}
    for row in rows:
        title = f"{row['corpus']} · {cut_of(row)}"
        groups.setdefault((title, row.get("corpus_fingerprint")), []).append(row)
    return ((title, members) for (title, _), members in groups.items())


def _domains(result: Row, domains: Sequence[Row], most: int | None) -> Grid:
    largest = sorted(domains, key=lambda domain: -domain["tokens"])[:most]
    rows = [
        [marked(d["domain"] or "(none)", d), f"{d['documents']:,}", *_headline(d)] for d in largest
    ]
    if len(largest) < len(domains):
        rows.append([f"and {len(domains) - len(largest):,} more"])
    macro_ppl, macro_bpb = number(result["macro_ppl"], 2), number(result["macro_bpb"], 4)
    rows.append(["macro average", "", "", macro_ppl, "", macro_bpb])
    return Grid(["domain", "documents", *_HEADLINE], rows)


def _headline(row: Row) -> list[str]:
    return [f"{row['tokens']:,}", *interval(row, "ppl", 2), *interval(row, "bpb", 4)]


def _details(row: Row) -> list[str]:
    return [
        row["model"],
        engine_of(row),
        number(row["bits_per_token"], 4),
        number(row["bpc"], 4),
        number(row["word_ppl"], 2),
        *(
            number(v, 4)
            for v in (row["bits_per_token"] * math.log(2), row["nll_se"], row["nll_se_iid"])
        ),
    ]


def _left_out(row: Row) -> Iterator[str]:
    skips = {n: words for n, words in _SKIPS.items() if not (is_sample(row) and "unselected" in n)}
    yield from (f"{words}: {row[column]:,}." for column, words in skips.items() if row[column])
    yield from (f"{row['model']}: {doubt}" for doubt in doubts_about(Result.from_row(row)))


def _remarks(row: Row) -> Iterator[str]:
    if row["nll_se"] is None:
        yield "There is too little text for an interval."
    elif is_sample(row):
        yield "Intervals and SE are clustered by document, and include the error from sampling."
    elif row["cluster_unit"] == "document":
        yield f"Intervals and SE are clustered by document ({row['clusters']:,})."
    else:
        yield f"Intervals and SE come from {row['clusters']} blocks, and speak of this text alone."
    if is_sample(row):
        yield "A sample's measures are estimates for the whole corpus. Its tokens are those scored."
    yield from _left_out(row)
    if row["tokens_left_out"]:
        yield f"Tokens left out by the protocol or a cap: {row['tokens_left_out']:,}."
    if row["protocol"] == "paloma" and (
        row["domain_field"] or "domain_from" in row["corpus_options"]
    ):
        yield f"{row['model']}: macro average perplexity {number(row['macro_ppl'], 2)}."


def _name(row: Row) -> str:
    return marked(row["model"], row)


def short_id(row: Row) -> str:
    return str(row["evaluation_id"][:6])


def engine_of(row: Row) -> str:
    return f"{row['engine']} {row['dtype']}"
