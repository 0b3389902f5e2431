"""Where in a document a model's loss lies, or one model's gain on another. From kept tokens."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ray_eval.analysis.compare import paired_spans
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import Floats
from ray_eval.store.records import Result
from ray_eval.store.scanning import scan
from ray_eval.store.store import Row, Store


class Piece(NamedTuple):
    """The shortest stretch that is whole characters, and whole tokens for every model."""

    text: str
    bits: tuple[float, ...]
    """For each model."""


class Passage(NamedTuple):
    document_id: str
    pieces: list[Piece]
    is_whole: bool


def costliest(result: Row, documents: Sequence[int], width: int, store: Store) -> list[Passage]:
    """Of each document, the stretch of about `width` bytes that cost the most bits."""
    return _passages([result], documents, width, store)


def gains(a: Row, b: Row, count: int, width: int, store: Store) -> list[Passage]:
    """Of the documents in which each model gains most, the stretch in which it does."""
    if not (a["has_tokens"] and b["has_tokens"]):
        return []
    moved = paired_spans(Result.from_row(a), Result.from_row(b), store).documents.select(
        "document", change=pl.col("nll") - pl.col("reference_nll")
    )
    ways = (moved.filter(pl.col("change").sign() == sign) for sign in (-1, 1))
    size = pl.col("change").abs()
    chosen = pl.concat(rows.top_k(count, by=size) for rows in ways).sort(size, descending=True)
    return _passages([a, b], chosen["document"].to_list(), width, store)


def _passages(
    results: list[Row], documents: Sequence[int], width: int, store: Store
) -> list[Passage]:
    tokenizers = [store.tokenizer(row["tokenizer_fingerprint"]) for row in results]
    kept = [
        scan(store, "tokens", row["evaluation_id"])
        .filter(pl.col("document").is_in(documents))
        .collect()
        for row in results
    ]
    found = ([tokens.filter(document=document) for tokens in kept] for document in documents)
    return [_passage(sides, tokenizers, width) for sides in found if all(map(len, sides))]


def _passage(sides: list[pl.DataFrame], tokenizers: list[Tokenizer], width: int) -> Passage:
    # Counted from the document's end, since a protocol may leave its first token unscored.
    totals = [int(tokens["bytes"].sum()) for tokens in sides]
    ends = [t["bytes"].to_numpy().cumsum() - total for t, total in zip(sides, totals, strict=True)]
    whole = (
        own[np.append(~tokenizer.continues(tokens["token_id"].to_numpy())[1:], True)]
        for own, tokens, tokenizer in zip(ends, sides, tokenizers, strict=True)
    )
    cuts = np.unique(functools.reduce(np.intersect1d, whole))
    places = [cuts.searchsorted(own) for own in ends]
    nats = [np.bincount(own, t["nll"], len(cuts)) for own, t in zip(places, sides, strict=True)]
    bits = np.array(nats) / math.log(2)

    # Where they start at different bytes, their first piece is not the same text.
    skipped = int(len(set(totals)) > 1 and len(cuts) > 1)
    values = bits[0] if len(sides) == 1 else bits[1] - bits[0]
    starts = np.append(-totals[-1], cuts[:-1])
    stretch = _heaviest(values[skipped:], starts[skipped:], cuts[skipped:], width)
    first, last = (skipped + end for end in stretch)
    texts = _spelled(sides[-1], places[-1], range(first, last), tokenizers[-1])
    pieces = [Piece(text, tuple(bits[:, n].tolist())) for n, text in enumerate(texts, first)]
    return Passage(sides[-1]["document_id"][0], pieces, len(pieces) == len(cuts))


def _heaviest(values: Floats, starts: Ints, ends: Ints, width: int) -> tuple[int, int]:
    """The pieces that add most to the sum of all, whichever its sign."""
    firsts = np.flatnonzero((starts <= -width) | (starts == starts[0]))
    lasts = np.minimum(ends.searchsorted(starts[firsts] + width) + 1, len(ends))
    running = np.append(0, values.cumsum())
    best = np.argmax((running[lasts] - running[firsts]) * np.sign(running[-1]))
    return int(firsts[best]), int(lasts[best])


def _spelled(tokens: pl.DataFrame, places: Ints, pieces: range, tokenizer: Tokenizer) -> list[str]:
    """An ellipsis stands for tokens that were not scored, such as a chat's prompts."""
    ids, positions = (tokens[name].to_numpy() for name in ("token_id", "position"))
    edges = places.searchsorted(np.arange(pieces.start - 1, pieces.stop + 1))
    return [
        " … " * bool(start and positions[start] > positions[start - 1] + 1)
        + tokenizer.decode_next(ids[before:start].tolist(), *ids[start:end].tolist())[1]
        for before, start, end in zip(edges, edges[1:], edges[2:], strict=False)
    ]
