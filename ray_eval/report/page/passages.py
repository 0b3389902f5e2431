"""The text itself: the worst documents, and where one model gains on another."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

import polars as pl

from ray_eval.analysis.passages import Passage, costliest, gains
from ray_eval.core.errors import InputError, printable, visible
from ray_eval.report.blocks import number
from ray_eval.report.page.parts import Cell, Part, Section, Shaded, Table, counted, name, short
from ray_eval.report.page.selection import Selection, grouped, title_of
from ray_eval.store.scanning import scan
from ray_eval.store.store import Row, Store, is_task

_MOST_READ, _WORST, _SPELLED = 4, 5, 2
_MOST_PAIRS, _FEW_MODELS = 24, 5
_BYTES = 600
_HOTTEST, _HOTTEST_GAIN = 24, 8  # bits


def worst_documents(selection: Selection) -> Section:
    by_rank = itertools.zip_longest(*(board.contenders for board in selection.boards))
    leaders = (row for rows in by_rank for row in rows if row and not is_task(row))
    chosen = sorted(
        (r for r in leaders if r["bpb"] is not None and (r["documents"] > 1 or r["has_tokens"])),
        key=lambda r: not r["has_tokens"],
    )
    distinct = grouped(chosen, lambda row: (row["model"], row["corpus"]))[:_MOST_READ]
    lead = "By bits per byte. Where tokens were kept, the worst have their costliest passage."
    parts = [part for row, *_ in distinct for part in _worst_of(row, selection.store)]
    return Section("documents", "Worst documents", lead, parts)


def _worst_of(result: Row, store: Store) -> Iterator[Part]:
    documents = scan(store, "documents", result["evaluation_id"]).filter(pl.col("bytes") > 0)
    with_bits = documents.with_columns(bpb=pl.col("nll") / math.log(2) / pl.col("bytes"))
    worst = with_bits.sort("bpb", "document", descending=True).head(_WORST).collect()
    rows = [
        [
            name(row["document_id"], row["domain"] or ""),
            counted(row["tokens"]),
            Cell(number(row["bpb"], 3), value=row["bpb"]),
        ]
        for row in worst.to_dicts()
    ]
    yield Table(title_of(result), [name("document"), Cell("tokens"), Cell("bits/byte")], rows)
    if not result["has_tokens"]:
        return
    for passage in costliest(result, worst["document"][:_SPELLED].to_list(), _BYTES, store):
        pieces = [
            _piece(text, f"{bits:.1f} bits", bits / _HOTTEST) for text, (bits,) in passage.pieces
        ]
        note = "The whole document" if passage.is_whole else "Its costliest passage"
        scale = "0 bits", f"{_HOTTEST} or more"
        yield Shaded(
            short(passage.document_id), f"{note}, for {short(result['model'])}", pieces, scale
        )


def pairs_with_gains(selection: Selection, cases: Iterable[Row]) -> dict[str, list[Shaded]]:
    """By the two ids in order: of regressions and verdicts, and then of the leading models."""
    wanted = [(row["reference_id"], row["evaluation_id"]) for row in cases]
    leading = (
        [row["evaluation_id"] for row in board.contenders if row["has_tokens"]][:_FEW_MODELS]
        for board in selection.boards
    )
    in_turn = itertools.zip_longest(*(itertools.combinations(ids, 2) for ids in leading))
    wanted += (pair for pairs in in_turn for pair in pairs if pair)
    able = {key for key, row in selection.by_id.items() if row["has_tokens"] and not is_task(row)}
    distinct = dict.fromkeys(tuple(sorted(pair)) for pair in wanted if able.issuperset(pair))
    found = {}
    for pair in itertools.islice(distinct, _MOST_PAIRS):
        a, b = (selection.by_id[key] for key in pair)
        with contextlib.suppress(InputError):  # the view of the two says why
            passages = gains(a, b, _SPELLED, _BYTES, selection.store)
            found["-".join(pair)] = [_gain(passage, a, b) for passage in passages]
    return found


def _gain(passage: Passage, a: Row, b: Row) -> Shaded:
    names = [short(row["model"]) for row in (a, b)]
    if names[0] == names[1]:
        names = [f"{names[0]} ({row['evaluation_id'][:6]})" for row in (a, b)]

    def both(bits: Iterable[float]) -> str:
        return ", ".join(f"{n:,.1f} bits for {own}" for n, own in zip(bits, names, strict=True))

    pieces = [
        _piece(t, both(bits), (bits[0] - bits[1]) / _HOTTEST_GAIN) for t, bits in passage.pieces
    ]
    totals = map(sum, zip(*(piece.bits for piece in passage.pieces), strict=True))
    note = f"{'The whole document' if passage.is_whole else 'This passage'}: {both(totals)}"
    first, second = (f"{own} saves {_HOTTEST_GAIN} bits" for own in names)
    return Shaded(short(passage.document_id), note, pieces, (first, second), is_diverging=True)


def _piece(text: str, figures: str, heat: float) -> Cell:
    """Spaces show only where they are all that it has. A line still ends after its mark."""
    marked = visible(text) if text.isspace() else printable(text).replace("\n", "↵")
    note = f"{visible(text)}: {figures}"
    return Cell(marked.replace("↵", "↵\n"), note, heat=max(min(heat, 1), -1))
