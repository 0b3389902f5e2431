"""Finds where in a document a model's loss lies, or its gain on another."""

import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ray_eval.analysis.pairing import paired_spans
from ray_eval.analysis.texts import document_texts
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import Floats
from ray_eval.store.records import Result
from ray_eval.store.scanning import scan
from ray_eval.store.store import Store

_VIRAMA = 9  # the combining class of the signs that bind two Indic consonants
# A zero-width joiner, a skin tone, a Hangul vowel or final, and Arabic lam with alef.
_LIGATURE = re.compile(
    r"\u200d|.[\U0001f3fb-\U0001f3ff\u1160-\u11ff]|\u0644[\u0622\u0623\u0625\u0627]"
)


class Piece(NamedTuple):
    """Holds the shortest stretch that is whole letters, and whole tokens for every model."""

    text: str
    bits: tuple[float, ...]  # for each model


class Passage(NamedTuple):
    document_id: str
    pieces: list[Piece]
    is_whole: bool
    """Whether the bits are those of the whole document."""
    is_by_token: bool = True

    @property
    def bits(self) -> list[float]:
        """Returns what the passage costs each model."""
        by_model = zip(*(piece.bits for piece in self.pieces), strict=True)
        return [sum(bits) for bits in by_model]


def costliest(result: Result, documents: Sequence[int], width: int, store: Store) -> list[Passage]:
    """Returns, of each document, the stretch of about `width` bytes that costs the most bits."""
    return _passages([result], [documents], width, store)


def gains(a: Result, b: Result, count: int, width: int, store: Store) -> list[Passage]:
    """Returns the stretches in which each model gains, from its `count` best documents.

    Without kept tokens, it returns how those documents begin.
    """
    have_tokens = a.has_tokens and b.has_tokens
    if not (have_tokens or b.records_id):
        return []
    documents = paired_spans(a, b, store).documents
    moved = documents.with_columns(change=pl.col("nll") - pl.col("reference_nll"))
    size = pl.col("change").abs()
    gained = moved.filter(pl.col("change") < 0).top_k(count, by=size)
    lost = moved.filter(pl.col("change") > 0).top_k(count, by=size)
    chosen = pl.concat([gained, lost]).sort(size, descending=True)
    if not have_tokens:
        return _beginnings(b, chosen, width, store)
    numbers = [chosen[name].to_list() for name in ("reference_document", "document")]
    return _passages([a, b], numbers, width, store)


def _beginnings(result: Result, documents: pl.DataFrame, width: int, store: Store) -> list[Passage]:
    """Each is one piece, with the bits of its whole document."""
    tokens = 4 * (width + 1)  # a character may take four
    texts = document_texts(result, documents["document"].to_list(), tokens, store)
    passages = []
    for row in documents.filter(pl.col("document").is_in(list(texts))).to_dicts():
        text = texts[row["document"]]
        bits = row["reference_nll"] / math.log(2), row["nll"] / math.log(2)
        piece = Piece(text if len(text) <= width else f"{text[:width]}…", bits)
        passages.append(Passage(row["document_id"], [piece], is_whole=True, is_by_token=False))
    return passages


def _passages(
    results: list[Result], documents: Sequence[Sequence[int]], width: int, store: Store
) -> list[Passage]:
    """`documents` has their numbers in each result's corpus."""
    tokenizers = [store.tokenizer(result.tokenizer_fingerprint) for result in results]
    kept = [
        scan(store, "tokens", result.evaluation_id).filter(pl.col("document").is_in(own)).collect()
        for result, own in zip(results, documents, strict=True)
    ]
    passages = []
    for numbers in zip(*documents, strict=True):
        sides = [tokens.filter(document=own) for tokens, own in zip(kept, numbers, strict=True)]
        if all(len(tokens) for tokens in sides):
            passages.append(_passage(sides, tokenizers, width))
    return passages


def _passage(sides: list[pl.DataFrame], tokenizers: list[Tokenizer], width: int) -> Passage:
    """Cuts one document into pieces, and picks the stretch. `sides` has each model's tokens."""
    # Offsets count back from the document's end, since its first token may be unscored.
    lengths = [int(tokens["bytes"].sum()) for tokens in sides]
    token_ends = []
    boundaries = []  # where a model ends both a token and a character
    for tokens, tokenizer, length in zip(sides, tokenizers, lengths, strict=True):
        ends = tokens["bytes"].to_numpy().cumsum() - length
        continues_character = tokenizer.continues(tokens["token_id"].to_numpy())
        token_ends.append(ends)
        boundaries.append(ends[np.append(~continues_character[1:], True)])
    piece_ends = np.unique(functools.reduce(np.intersect1d, boundaries))
    piece_starts = np.append(-lengths[-1], piece_ends[:-1])

    piece_of_token = [piece_ends.searchsorted(ends) for ends in token_ends]
    nats = [
        np.bincount(numbers, tokens["nll"], len(piece_ends))
        for numbers, tokens in zip(piece_of_token, sides, strict=True)
    ]
    bits = np.array(nats) / math.log(2)
    values = bits[0] if len(sides) == 1 else bits[1] - bits[0]

    # Where the models start at different bytes, their first piece is not the same text.
    skip = 1 if len(set(lengths)) > 1 and len(piece_ends) > 1 else 0
    first, last = _heaviest(values[skip:], piece_starts[skip:], piece_ends[skip:], width)
    chosen = range(skip + first, skip + last)
    texts = _texts(sides[-1], piece_of_token[-1], chosen, tokenizers[-1])
    pieces = [
        Piece(text, tuple(bits[:, number].tolist()))
        for number, text in zip(chosen, texts, strict=True)
    ]
    return Passage(sides[-1]["document_id"][0], _with_marks(pieces), len(pieces) == len(piece_ends))


def _with_marks(pieces: list[Piece]) -> list[Piece]:
    """Joins the pieces that are drawn as one letter, since only the first would take up room."""
    joined = pieces[:1]
    for piece in pieces[1:]:
        last = joined[-1]
        if last.text and piece.text and _are_one_letter(last.text[-1], piece.text[0]):
            bits = tuple(map(sum, zip(last.bits, piece.bits, strict=True)))
            joined[-1] = Piece(last.text + piece.text, bits)
        else:
            joined.append(piece)
    return joined


def _are_one_letter(first: str, second: str) -> bool:
    if first.isspace() or second.isspace():
        return False
    is_mark = unicodedata.category(second).startswith("M")
    is_conjunct = unicodedata.combining(first) == _VIRAMA and second.isalpha()
    return is_mark or is_conjunct or bool(_LIGATURE.search(first + second))


def _heaviest(values: Floats, starts: Ints, ends: Ints, width: int) -> tuple[int, int]:
    """Returns the bounds of the pieces that add most to the sum of all, whichever its sign."""
    firsts = np.flatnonzero((starts <= -width) | (starts == starts[0]))
    lasts = np.minimum(ends.searchsorted(starts[firsts] + width) + 1, len(ends))
    running = np.append(0, values.cumsum())
    best = np.argmax((running[lasts] - running[firsts]) * np.sign(running[-1]))
    return int(firsts[best]), int(lasts[best])


def _texts(
    tokens: pl.DataFrame, piece_of_token: Ints, pieces: range, tokenizer: Tokenizer
) -> list[str]:
    """Decodes each piece. An ellipsis stands for unscored tokens, such as a chat's prompts."""
    ids = tokens["token_id"].to_numpy()
    positions = tokens["position"].to_numpy()
    texts = []
    for piece in pieces:
        before, start, end = piece_of_token.searchsorted([piece - 1, piece, piece + 1])
        _, text = tokenizer.decode_next(ids[before:start].tolist(), *ids[start:end].tolist())
        has_gap = start > 0 and positions[start] > positions[start - 1] + 1
        texts.append(f" … {text}" if has_gap else text)
    return texts
