"""What `compare` and `gate` say."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import polars as pl

from ray_eval.analysis.answers import flipped, questions_in
from ray_eval.analysis.passages import Passage, gains
from ray_eval.analysis.verdicts import worst
from ray_eval.core.errors import visible
from ray_eval.report.blocks import Block, Grid, Heading, Remark, number, size
from ray_eval.report.findings import finding_of_pair
from ray_eval.report.measures import MEASURES, small
from ray_eval.report.tasks import flips_report
from ray_eval.store.store import Row, Store, is_sample, is_task
from ray_eval.store.views import marked

_MOST_DOMAINS = 12
_WORST_SHOWN = 5
_CHARACTERS_BEFORE = 32
_PASSAGES_EACH_WAY, _PASSAGE_BYTES = 3, 48
_OWN = {"ppl": 3, "bpb": 5, "bytes_per_token": 2}
_BROKEN_DOWN = ("ppl_ratio", "kld", "top1_agreement")


def compare_report(rows: Sequence[Row], store: Store) -> Iterator[Block]:
    for row in rows:
        yield Heading(f"{marked(label(row), row)} against {row['reference']} · {title(row)}")
        yield Remark(finding_of_pair(row, row["reference"], label(row)))
        sides = [
            [name, row[key][:6], *(number(row[side + n], digits) for n, digits in _OWN.items())]
            for name, key, side in (
                (row["reference"], "reference_id", "reference_"),
                (label(row), "evaluation_id", ""),
            )
        ]
        yield Grid(["model", "id", "perplexity", "bits/byte", "bytes/token"], sides, left=2)
        yield _overall(row)
        if is_task(row):
            yield from flips_report(row, row["flipped"])
        if len(row["domains"]) > 1:
            yield _domains(row["domains"], ["ppl_ratio"] * bool(row["tokens"]) + ["bpb_delta"])
        if row["moved_most"] and not is_task(row):
            headers = "documents that moved most", "domain", "bytes", "bits/byte", "now", "bits"
            yield Grid(headers, map(_moved, row["moved_most"]), left=2, folding=(0, 1))
            yield from _gains(row, store)
        yield from _remarks([row], len(row["domains"]) > 1)


def gate_report(
    rows: Sequence[Row], store: Store, has_failures: bool, verdict_first: bool
) -> list[Block]:
    """A terminal shows the last lines, and a page the first."""
    details: list[Block] = []
    rankings: list[Block] = []
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["reference_id"], row["corpus"]), []).append(row)
    for group in groups.values():
        has_domains = False
        for row in group:
            domains = store.read_table("comparison_domains", row["comparison_id"]).to_dicts()
            has_domains |= len(domains) > 1
            details += () if row["is_noise_floor"] else _candidate(row, domains, store)
        rankings += _ranking(group, has_domains)
    verdict = "none, since not all was scored" if has_failures else overall_verdict(rows)
    end = Heading(f"Verdict: {verdict}")
    return [end, *rankings, *details] if verdict_first else [*details, *rankings, end]


def overall_verdict(rows: Sequence[Row]) -> str:
    return worst([row["verdict"] for row in rows])


def label(row: Row) -> str:
    """The candidate's name, and how it was run where the reference was run otherwise."""
    words = "engine", "dtype", "quantization", "protocol"
    unlike = [
        str(row[name]) if name in words else f"{name} {row[name]}"
        for name in (*words, "context", "stride")
        if row[name] and row[name] != row[f"reference_{name}"]
    ]
    return str(row["candidate"]) + (f" ({', '.join(unlike)})" if unlike else "")


def title(row: Row) -> str:
    cut = ((name, row[f"reference_{name}"]) for name in ("context", "stride"))
    settings = "".join(f", {name} {value}" for name, value in cut if value)
    return f"{row['corpus']} · {row['reference_protocol']}{settings}"


def check_cells(check: Row) -> list[str]:
    name, form = MEASURES[check["measure"]]
    bound = "≥" if check["measure"] in ("top1_agreement", "acc_delta") else "≤"
    estimate = _estimate(form, check["value"], check["low"], check["high"])
    limit = f"{bound} {form(check['limit'])}"
    return [check["domain"] or "(all)", name, estimate, limit, check["verdict"]]


def text_needed(row: Row) -> str:
    if row["tokens_needed"] is None:
        return "There is too little text to tell how much more would decide it."
    return f"About {row['tokens_needed']:,} more tokens of such text would decide it."


def _ranking(group: list[Row], has_domains: bool) -> Iterator[Block]:
    first = max(group, key=lambda row: row["tokens"])
    yield Heading(f"Against {first['reference']} · {title(first)}")
    headers = "rank", "candidate", "size", "ppl ratio", "KLD", "top-1", "RMS Δp", "verdict"
    yield Grid(headers, map(_ranked, group), left=2, folding=(1,))
    yield Remark(
        f"The reference has a perplexity of {number(first['reference_ppl'], 3)} on "
        f"{'a sample of ' * is_sample(first)}{first['tokens']:,} tokens, "
        f"and takes {size(first['reference_size'])}."
    )
    if any(row["tied_with"] for row in group):
        yield Remark("A rank after = is one whose KLD is not significantly different.")
    yield from _remarks(group, has_domains)


def _candidate(row: Row, domains: list[Row], store: Store) -> Iterator[Block]:
    yield Heading(f"{marked(label(row), row)} · {title(row)}: {row['verdict']}")
    shown = [c for c in row["checks"] if c["domain"] is None or c["verdict"] != "pass"]
    if shown:
        headers = "text", "limit on", "estimate (95% interval)", "limit", "verdict"
        yield Grid(headers, map(check_cells, shown))
    if row["verdict"] == "inconclusive":
        yield Remark(text_needed(row))
    yield _overall(row)
    if is_task(row):
        yield from flips_report(row, flipped(questions_in(row, store)))
    tail = [small(row[f"kld_{name}"]) for name in ("median", "p99", "p999", "max")]
    yield Grid(["", "median", "99%", "99.9%", "maximum"], [["KLD of a token", *tail]])
    if len(domains) > 1:
        yield _domains(domains, _BROKEN_DOWN)
    positions = store.read_table("comparison_positions", row["comparison_id"]).to_dicts()
    yield _breakdown(
        "context", [(_range(position), position) for position in positions], _BROKEN_DOWN
    )
    tokens = store.read_table("worst_tokens", row["comparison_id"]).filter(pl.col("kld") > 0)
    if len(tokens):
        headers = "document", "worst tokens, in ⟦⟧", "reference expects", "candidate", "KLD"
        yield Grid(headers, map(_worst, tokens.head(_WORST_SHOWN).to_dicts()), 4, (0, 1, 2, 3))


def _overall(row: Row) -> Grid:
    known = (name for name in MEASURES if row[name] is not None)
    return Grid(["", "estimate (95% interval)"], [[MEASURES[n][0], _cell(row, n)] for n in known])


def _domains(domains: list[Row], measures: Sequence[str]) -> Grid:
    """Those that are flagged come first, and then the largest."""
    ordered = sorted(domains, key=lambda domain: (not domain["is_flagged"], -domain["bytes"]))
    named = [((d["domain"] or "(none)") + " *" * d["is_flagged"], d) for d in ordered]
    grid = _breakdown("domain", named[:_MOST_DOMAINS], measures)
    rest = [[f"and {len(named) - _MOST_DOMAINS:,} more"]] * (len(named) > _MOST_DOMAINS)
    return grid._replace(rows=[*grid.rows, *rest])


def _breakdown(header: str, named: list[tuple[str, Row]], measures: Sequence[str]) -> Grid:
    rows = [[name, *(_cell(row, measure) for measure in measures)] for name, row in named]
    return Grid([header, *(MEASURES[measure][0] for measure in measures)], rows)


def _range(position: Row) -> str:
    first, last = position["context_from"], position["context_to"] - 1
    return f"{first}–{last}" if last > first else str(first)


def _ranked(row: Row) -> list[str]:
    rank = "".join([str(row["rank"] or ""), *(f" ={other}" for other in row["tied_with"] or ())])
    values = (MEASURES[name][1](row[name]) for name in (*_BROKEN_DOWN, "rms_dp"))
    name = "the reference again (noise floor)" if row["is_noise_floor"] else label(row)
    return [rank, marked(name, row), size(row["size"]), *values, row["verdict"] or "–"]


def _moved(document: Row) -> list[str]:
    return [
        document["document_id"],
        document["domain"] or "",
        f"{document['bytes']:,}",
        *(number(document[name], 4) for name in ("reference_bpb", "bpb")),
        number(document["bits_delta"], 1, "+"),
    ]


def _gains(row: Row, store: Store) -> Iterator[Block]:
    a, b = (store.result(row[key]) for key in ("reference_id", "evaluation_id"))
    if a and b and (passages := gains(a, b, _PASSAGES_EACH_WAY, _PASSAGE_BYTES, store)):
        headers = "document", "passage that moved most, its main piece in ⟦⟧", "bits", "now"
        yield Grid(headers, map(_gain, passages), left=2, folding=(0, 1))


def _gain(passage: Passage) -> list[str]:
    theirs, ours = (sum(piece.bits[side] for piece in passage.pieces) for side in (0, 1))
    main = max(passage.pieces, key=lambda one: (one.bits[1] - one.bits[0]) * (ours - theirs))
    texts = (f"⟦{visible(one.text)}⟧" if one is main else one.text for one in passage.pieces)
    return [passage.document_id, "".join(texts), number(theirs, 1), number(ours, 1)]


def _worst(token: Row) -> list[str]:
    texts = (
        f"{token['text_before'][-_CHARACTERS_BEFORE:]}⟦{visible(token['token'])}⟧",
        f"⟦{visible(token['reference_top_token'])}⟧ {token['reference_confidence']:.0%}",
        f"⟦{visible(token['top_token'])}⟧",
    )
    return [token["document_id"], *texts, small(token["kld"])]


def _remarks(rows: Sequence[Row], has_domains: bool) -> Iterator[Remark]:
    first = rows[0]
    if first["bpb_delta_low"] is None:
        yield Remark("There is too little text for an interval.")
    elif any(map(is_sample, rows)):
        yield Remark(
            "A sample's differences are estimated from the documents that both models scored. "
            "Intervals are paired by document, and include the error from sampling."
        )
    elif first["cluster_unit"] == "document":
        yield Remark(f"Intervals are paired by document ({first['clusters']:,}).")
    else:
        yield Remark(f"Intervals are paired over {first['clusters']} blocks of this text alone.")
    if has_domains:
        yield Remark(
            "A * marks a domain whose loss changed significantly, after Holm's correction."
        )
    yield from map(Remark, dict.fromkeys(note for row in rows for note in row["notes"]))


def _cell(row: Row, measure: str) -> str:
    return _estimate(MEASURES[measure][1], *(row[measure + end] for end in ("", "_low", "_high")))


def _estimate(form: Callable[[float], str], value: Any, low: Any, high: Any) -> str:
    if value is None:
        return "–"
    return form(value) + ("" if None in (low, high) else f" ({form(low)} – {form(high)})")
