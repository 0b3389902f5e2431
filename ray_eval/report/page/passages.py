"""Shows the text itself: the worst documents, and where one model gains on another."""

import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from ray_eval.analysis.passages import Passage, costliest, gains
from ray_eval.core.errors import InputError, printable, visible
from ray_eval.core.groups import grouped
from ray_eval.report.blocks import Cell, table
from ray_eval.report.cells import counted, figure, name
from ray_eval.report.formats import noted, short, short_id
from ray_eval.report.labels import marks_of
from ray_eval.report.page.parts import Part, Section, Shaded
from ray_eval.report.stored.selection import Selection, interleaved
from ray_eval.report.tokens import kept_apart
from ray_eval.store.files import StoreError
from ray_eval.store.records import Change, Comparison, Result
from ray_eval.store.scanning import scan
from ray_eval.store.store import Store

_MOST_RESULTS = 4
_WORST_DOCUMENTS = 5
_PASSAGES = 2
_PASSAGE_BYTES = 600
_MOST_PAIRS = 24
_LEADERS = 5
_HOTTEST_BITS = 24
_HOTTEST_GAIN_BITS = 8
_TINT = 0.3  # of a document whose tokens have no figures


def worst_documents(selection: Selection) -> Section:
    results = [
        result
        for result in interleaved(board.contenders for board in selection.boards)
        if not result.is_task
        and result.bpb.value is not None
        and (result.documents > 1 or result.has_tokens)
    ]
    results.sort(key=lambda result: not result.has_tokens)
    groups = grouped(results, lambda result: (result.model, result.corpus))[:_MOST_RESULTS]
    parts = [part for group in groups for part in _worst_of(group[0], selection.store)]
    lead = "By bits per byte. Where tokens were kept, the worst have their costliest passage."
    return Section("documents", "Worst documents", lead, parts)


def _worst_of(result: Result, store: Store) -> Iterator[Part]:
    documents = scan(store, "documents", result.evaluation_id).filter(pl.col("bytes") > 0)
    documents = documents.with_columns(bpb=pl.col("nll") / math.log(2) / pl.col("bytes"))
    worst = documents.sort("bpb", "document", descending=True).head(_WORST_DOCUMENTS).collect()
    rows = [
        [
            name(row["document_id"], row["domain"] or ""),
            counted(row["tokens"]),
            figure(row["bpb"], 3),
        ]
        for row in worst.to_dicts()
    ]
    model = short(result.model)
    title = f"{noted(model, marks_of(result))} · {short(result.corpus)} · {result.protocol_label}"
    yield table(["document", "tokens", "bits/byte"], rows, title=title)
    if not result.has_tokens:
        return
    for passage in costliest(
        result, worst["document"][:_PASSAGES].to_list(), _PASSAGE_BYTES, store
    ):
        pieces = [
            _piece(text, f"{bits:.1f} bits", bits / _HOTTEST_BITS)
            for text, (bits,) in passage.pieces
        ]
        extent = "The whole document" if passage.is_whole else "Its costliest passage"
        scale = "0 bits", f"{_HOTTEST_BITS} or more"
        yield Shaded(short(passage.document_id), f"{extent}, for {model}", pieces, scale)


def gains_by_pair(
    selection: Selection, cases: Iterable[Change | Comparison]
) -> dict[str, list[Shaded]]:
    """Returns passages by their pair's sorted ids: for these cases, and then for the leaders."""
    of_boards = []
    for board in selection.boards:
        leaders = sorted(board.contenders, key=lambda result: not result.has_tokens)[:_LEADERS]
        of_boards.append(list(itertools.combinations([one.evaluation_id for one in leaders], 2)))
    wanted = [(case.reference_id, case.evaluation_id) for case in cases] + interleaved(of_boards)
    with_text = {one.evaluation_id for one in selection.results if not one.is_task}
    pairs = dict.fromkeys(tuple(sorted(pair)) for pair in wanted if with_text.issuperset(pair))

    shaded = {}
    for first, second in list(pairs)[:_MOST_PAIRS]:
        a = selection.by_id[first]
        b = selection.by_id[second]
        try:
            passages = gains(a, b, _PASSAGES, _PASSAGE_BYTES, selection.store)
        except (InputError, StoreError):  # the view of the two says why
            continue
        shaded[f"{first}-{second}"] = [_gain(passage, a, b) for passage in passages]
    return shaded


def _gain(passage: Passage, a: Result, b: Result) -> Shaded:
    first = short(a.model)
    second = short(b.model)
    if first == second:
        first = noted(first, short_id(a.evaluation_id))
        second = noted(second, short_id(b.evaluation_id))

    def figures(bits: Sequence[float]) -> str:
        return f"{bits[0]:,.1f} bits for {first}, {bits[1]:,.1f} bits for {second}"

    if not passage.is_by_token:
        ((text, bits),) = passage.pieces
        piece = _piece(text, figures(bits), math.copysign(_TINT, bits[0] - bits[1]))
        scale = f"better for {first}", f"better for {second}"
        note = f"The whole document: {figures(bits)}"
        return Shaded(
            short(passage.document_id), note, [replace(piece, note=note)], scale, is_diverging=True
        )

    pieces = [
        _piece(text, figures(bits), (bits[0] - bits[1]) / _HOTTEST_GAIN_BITS)
        for text, bits in passage.pieces
    ]
    extent = "The whole document" if passage.is_whole else "This passage"
    note = f"{extent}: {figures(passage.bits)}"
    scale = f"{first} saves {_HOTTEST_GAIN_BITS} bits", f"{second} saves {_HOTTEST_GAIN_BITS} bits"
    return Shaded(short(passage.document_id), note, pieces, scale, is_diverging=True)


def _piece(text: str, figures: str, heat: float) -> Cell:
    """Marks what prints nothing only in a piece that has nothing else. A line still breaks."""
    is_blank = not any(unicodedata.category(one)[0] in "LNPS" for one in text)
    shown = visible(text) if is_blank else printable(text).replace("\n", "↵")
    note = f"{kept_apart(visible(text))}: {figures}"
    return Cell(shown.replace("↵", "↵\n"), note, heat=max(min(heat, 1), -1))
