"""The sections that go into the text: domains, compressors, the worst documents, and records."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import polars as pl

from ray_eval.measures.baselines import COMPRESSORS
from ray_eval.report.blocks import number, size
from ray_eval.report.explanations import on_scored_text
from ray_eval.report.page.parts import Cell, Part, Passage, Record, Section, Table, name, short
from ray_eval.report.page.selection import MOST_BOARDS, Board, Selection, grouped, title_of
from ray_eval.store.scanning import scan
from ray_eval.store.store import Row, is_sample
from ray_eval.store.views import marks_of

_MOST_MAPS, _MOST_DOMAINS, _HOTTEST = 4, 24, 0.5
_MOST_MODELS = 5
_MOST_READ, _WORST, _SPELLED, _TOKENS = 4, 5, 2, 250
_MOST_RECORDS, _LONGEST_FIELD = 600, 500
_RECORD = """evaluation_id model_source revision tokenizer tokenizer_revision corpus_source
corpus_fingerprint text_field id_field domain_field corpus_options max_documents protocol context
stride max_windows prefix_token engine dtype quantization engine_options trust_remote_code versions
hardware tokens bytes nll share_scored precision precision_per_domain seed ppl_corpus_low
ppl_corpus_high created_at"""


def domains(selection: Selection) -> Section:
    maps = filter(None, (_heat_map(board, selection) for board in selection.boards))
    lead = "Bits per byte. The darker a cell, the further that model is behind the domain's best."
    return Section("domains", "Models and domains", lead, list(itertools.islice(maps, _MOST_MAPS)))


def _heat_map(board: Board, selection: Selection) -> Table | None:
    sizes = Counter(
        {d["domain"]: d["bytes"] for d in selection.rows("domains", board.rows[0]["evaluation_id"])}
    )
    if len(sizes) < 2:
        return None
    shown = sorted((domain for domain, _ in sizes.most_common(_MOST_DOMAINS)), key=str)
    found = (
        {d["domain"]: d["bpb"] for d in selection.rows("domains", r["evaluation_id"])}
        for r in board.rows
    )
    values = [[of_model.get(domain) for domain in shown] for of_model in found]
    best = [min(filter(None, column), default=1) for column in zip(*values, strict=True)]
    behind = [[(v or b) / b - 1 for v, b in zip(row, best, strict=True)] for row in values]
    hottest = min(max(0.01, *map(max, behind)), _HOTTEST)
    rows = [
        [
            name(row["model"], marks_of(row)),
            *(Cell(number(v, 3), heat=min(b / hottest, 1)) for v, b in zip(*own, strict=True)),
        ]
        for row, *own in zip(board.rows, values, behind, strict=True)
    ]
    note = f"The darkest is {hottest:.0%} behind, or more." * (len(rows) > 1)
    note += f" These are the largest of {len(sizes):,} domains." * (len(sizes) > len(shown))
    headers = [
        name("model"),
        *(Cell(short(domain or "(none)"), style="domain") for domain in shown),
    ]
    return Table(board.title, headers, rows, note)


def compressors(selection: Selection) -> Section:
    tables = filter(
        None, (_compressed(board, selection) for board in selection.boards[:MOST_BOARDS])
    )
    lead = (
        "To what size each would compress the text. A decoder would need the model's weights too."
    )
    return Section("compressors", "Against compressors", lead, list(tables))


def _compressed(board: Board, selection: Selection) -> Table | None:
    models = [row for row in board.rows if row["rank"] and not is_sample(row)][:_MOST_MODELS]
    baselines = next(
        filter(None, (selection.rows("baselines", r["evaluation_id"]) for r in models)), []
    )
    rivals = [
        on_scored_text(row, models[0]) | {"model": row["baseline"]}
        for row in baselines
        if row["baseline"] in COMPRESSORS
    ]
    if not rivals:
        return None
    both = sorted(models + rivals, key=lambda row: row["bpb"] or 0)
    rows = [
        [
            name(row["model"]),
            Cell(number(row["bpb"], 3), style="strong"),
            Cell(
                style="bar solid" + " faint" * (row in rivals),
                bar=(0, 0, (row["bpb"] or 0) / both[-1]["bpb"]),
            ),
            Cell(size(row["compressed_bytes"])),
            Cell(size(row.get("description_bytes"))),
        ]
        for row in both
    ]
    headers = [name(""), Cell("bits/byte"), Cell(style="bar"), Cell("size"), Cell("with weights")]
    return Table(f"{board.title} · {size(models[0]['bytes'])} of text", headers, rows)


def worst_documents(selection: Selection) -> Section:
    leaders = (
        row
        for ranks in itertools.zip_longest(*(b.rows for b in selection.boards))
        for row in ranks
        if row
    )
    chosen = sorted(
        (r for r in leaders if r["documents"] > 1 or r["has_tokens"]),
        key=lambda r: not r["has_tokens"],
    )
    distinct = grouped(chosen, lambda row: (row["model"], row["corpus"]))
    lead = "By bits per byte. Where tokens were kept, the darker one is, the more it cost."
    parts = [part for row, *_ in distinct[:_MOST_READ] for part in _worst_of(row, selection)]
    return Section("documents", "Worst documents", lead, parts)


def _worst_of(result: Row, selection: Selection) -> Iterator[Part]:
    key = result["evaluation_id"]
    documents = scan(selection.store, "documents", key).filter(pl.col("bytes") > 0)
    with_bits = documents.with_columns(bpb=pl.col("nll") / math.log(2) / pl.col("bytes"))
    worst = with_bits.sort("bpb", "document", descending=True).head(_WORST).collect().to_dicts()
    yield Table(
        title_of(result),
        [name("document"), Cell("tokens"), Cell("bits/byte")],
        [
            [
                name(r["document_id"], short(r["domain"] or "")),
                Cell(f"{r['tokens']:,}"),
                Cell(number(r["bpb"], 3)),
            ]
            for r in worst
        ],
    )
    for row in worst[:_SPELLED] if result["has_tokens"] else ():
        tokens = (
            scan(selection.store, "tokens", key)
            .filter(document=row["document"])
            .head(_TOKENS)
            .collect()
        )
        texts = selection.store.tokenizer(result["tokenizer_fingerprint"]).spell(
            tokens["token_id"].to_list()
        )
        title = short(row["document_id"]) + f", its first {_TOKENS} tokens" * (
            row["tokens"] > _TOKENS
        )
        yield Passage(title, list(zip(texts, tokens["nll"] / math.log(2), strict=True)))


def records(selection: Selection) -> Section:
    shown = sorted(
        selection.latest[-_MOST_RECORDS:], key=lambda r: (r["series"] or r["model"], r["step"] or 0)
    )
    lead = "What it takes to repeat each result."
    if more := len(selection.latest) - len(shown):
        lead += f" `ray-eval show ID` has those of {more:,} older ones."
    parts = [
        Record(
            title_of(row),
            [
                (n, str(row[n])[:_LONGEST_FIELD])
                for n in _RECORD.split()
                if row[n] not in (None, "{}")
            ],
        )
        for row in shown
    ]
    return Section("records", "Records", lead, parts)
