"""The tables of the details: domains, compressors and overlaps."""

import itertools
from collections import Counter

from ray_eval.analysis.boards import Board
from ray_eval.analysis.held_out import without_overlaps
from ray_eval.measures.baselines import COMPRESSORS
from ray_eval.report.blocks import number, percent, size
from ray_eval.report.explanations import on_scored_text
from ray_eval.report.page.parts import Cell, Section, Table, measured, model, name, short
from ray_eval.report.page.selection import MOST_ROWS, Selection
from ray_eval.store.store import Row, is_sample, is_task
from ray_eval.store.views import cut_of

_MOST_MAPS, _MOST_DOMAINS, _HOTTEST = 4, 24, 0.5
_MOST_MODELS = 5


def domains(selection: Selection) -> Section:
    maps = filter(None, (_heat_map(board, selection) for board in selection.boards))
    lead = "The stronger a cell's colour, the further that model is behind the domain's best."
    return Section("domains", "Models and domains", lead, list(itertools.islice(maps, _MOST_MAPS)))


def _heat_map(board: Board, selection: Selection) -> Table | None:
    first, models = board.rows[0], board.contenders[:MOST_ROWS]
    table, measure = ("task_domains", "acc") if is_task(first) else ("domains", "bpb")
    sizes = Counter(
        {d["domain"]: d["bytes"] for d in selection.rows("domains", first["evaluation_id"])}
    )
    if len(sizes) < 2:
        return None
    shown = sorted((domain for domain, _ in sizes.most_common(_MOST_DOMAINS)), key=str)
    found = (
        {d["domain"]: d[measure] for d in selection.rows(table, r["evaluation_id"])} for r in models
    )
    values = [[of_model.get(domain) for domain in shown] for of_model in found]
    pick = max if is_task(first) else min
    best = [pick(filter(None, column), default=0) for column in zip(*values, strict=True)]
    behind = [
        [0 if v is None or not b else abs(v / b - 1) for v, b in zip(row, best, strict=True)]
        for row in values
    ]
    hottest = min(max(0.01, *map(max, behind)), _HOTTEST)

    def cell(value: float | None, lag: float) -> Cell:
        text = percent(value) if is_task(first) else number(value, 3)
        return Cell(text, value=value, heat=min(lag / hottest, 1))

    rows = [
        [model(row), *map(cell, *own)] for row, *own in zip(models, values, behind, strict=True)
    ]
    note = "Accuracy." if is_task(first) else "Bits per byte."
    note += f" The strongest colour is {hottest:.0%} behind, or more." * (len(rows) > 1)
    note += f" These are the largest of {len(sizes):,} domains." * (len(sizes) > len(shown))
    headers = [name("model"), *(Cell(short(one or "(none)"), style="domain") for one in shown)]
    return Table(short(board.title), headers, rows, note)


def compressors(selection: Selection) -> Section:
    tables = filter(None, (_compressed(board, selection) for board in selection.boards))
    lead = (
        "To what size each would compress the text. A decoder would need the model's weights too."
    )
    return Section("compressors", "Against compressors", lead, list(tables))


def _compressed(board: Board, selection: Selection) -> Table | None:
    models = [row for row in board.contenders if row["rank"] and not is_sample(row)][:_MOST_MODELS]
    baselines = next(
        filter(None, (selection.rows("baselines", r["evaluation_id"]) for r in models)), []
    )
    rivals = [on_scored_text(row, models[0]) for row in baselines if row["baseline"] in COMPRESSORS]
    if not rivals:
        return None
    both = sorted(models + rivals, key=lambda row: row["bpb"] or 0)

    def cells(row: Row) -> list[Cell]:
        share = (row["bpb"] or 0) / both[-1]["bpb"]
        return [
            name(row["baseline"]) if row in rivals else model(row),
            Cell(number(row["bpb"], 3), "", "strong", row["bpb"]),
            Cell(style="bar solid" + " faint" * (row in rivals), bar={"low": 0, "high": share}),
            *(
                Cell(size(n), value=n)
                for n in map(row.get, ("compressed_bytes", "description_bytes"))
            ),
        ]

    headers = [
        name("model"),
        Cell("bits/byte"),
        Cell(style="bar"),
        Cell("size"),
        Cell("with weights"),
    ]
    title = f"{short(board.title)} · {size(models[0]['bytes'])} of text"
    return Table(title, headers, list(map(cells, both)))


def overlaps(selection: Selection) -> Section:
    shown = [row for board in selection.boards for row in board.contenders][:MOST_ROWS]

    def cells(row: Row) -> list[Cell]:
        flagged = row["documents"] - row["clean_documents"]
        return [
            model(row),
            name(row["corpus"], cut_of(row)),
            Cell(f"{flagged:,} of {row['documents']:,}", value=flagged),
            *(measured(row, measure, 4) for measure in ("bpb", "clean_bpb")),
        ]

    rows = without_overlaps(selection.store, shown).drop_nulls("clean_documents").to_dicts()
    headers = [name("model"), name("corpus"), *map(Cell, ("flagged", "bits/byte", "without them"))]
    lead = "Results with and without the documents that repeat, or that the training text holds."
    table = Table("", headers, list(map(cells, rows)))
    return Section("overlaps", "Held out", lead, [table] * bool(rows))
