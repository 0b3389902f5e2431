"""Cuts a file of token ids into its documents, and reads them in blocks."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from ray_eval.corpus import limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.pretokenized import TokenCorpus, unknown_id_message
from ray_eval.corpus.separators import find_separators
from ray_eval.corpus.streams import Records, Unreadable
from ray_eval.corpus.token_layouts import (
    BLOCK,
    COPY_AGAIN,
    Array,
    Layout,
    MegatronIndex,
    check_wide_enough,
    has_beside,
    read_layout,
)
from ray_eval.spec.job import Corpus

_SEPARATOR_SAMPLE_IDS = 2**18


def read_tokens(piece: Piece, corpus: Corpus) -> Records:
    """Yields each document's ids. Until the tokenizer is known, it only checks the layout."""
    with ExitStack() as stack:
        stored = stack.enter_context(streams.opened(piece.file))
        index = stack.enter_context(streams.opened(piece.file.index)) if piece.file.index else None
        layout = read_layout(piece.file, stored, index, corpus)
        if not isinstance(corpus, TokenCorpus):
            return
        if not layout.says_width:
            check_wide_enough(layout.ids, corpus)
        for start, end in _document_spans(layout, piece, corpus):
            _check_length(start, end)
            ids = layout.ids.read(start, end)
            fault = unknown_id_message(ids, corpus, start)
            if fault:
                raise Unreadable(fault)
            yield 0, ids


def _document_spans(layout: Layout, piece: Piece, corpus: TokenCorpus) -> Iterator[tuple[int, int]]:
    """Yields where each document of a piece starts and ends among the ids."""
    ids = layout.ids
    if layout.megatron:
        for document in _share_of(piece, layout.megatron.first_sequences.count - 1):
            yield _indexed_span(layout.megatron, document, ids)
    elif layout.row_length:
        for row in _share_of(piece, ids.count // layout.row_length):
            yield row * layout.row_length, (row + 1) * layout.row_length
    elif layout.item_offsets:
        for item in _share_of(piece, layout.item_offsets.count - 1):
            yield _item_span(layout.item_offsets, item, ids)
    elif ids.count:
        separators = _separators_of(ids, piece.file, corpus)
        share = _share_of(piece, ids.count)
        keeps_opening = corpus.reading.is_one_document
        yield from itertools.pairwise(_document_bounds(ids, share, separators, keeps_opening))


def _separators_of(ids: Array, file: CorpusFile, corpus: TokenCorpus) -> list[int]:
    """Returns a stream's separators. Every piece looks at the same ids, and so finds the same."""
    last = ids.at(ids.count - 1)
    separators = find_separators(ids.read(0, _SEPARATOR_SAMPLE_IDS), last, corpus)
    needs_index = last not in separators and not corpus.reading.is_one_document
    if needs_index and has_beside(file, ".index"):
        raise Unreadable(
            f"only datatrove's {file.location.name}.index says where its documents end, and that "
            "is not read. Write it with a special token as eos_token."
        )
    return separators


def _share_of(piece: Piece, count: int) -> range:
    """Returns which of a file's `count` items belong to a piece, in proportion to its bytes."""
    whole = piece.file.size + 1

    def items_before(offset: int) -> int:
        return (count * min(offset, whole) + whole - 1) // whole

    return range(items_before(piece.start), items_before(piece.stop))


def _indexed_span(index: MegatronIndex, document: int, ids: Array) -> tuple[int, int]:
    sequences = index.sequence_offsets.count

    def start_of(sequence: int) -> int:
        if sequence == sequences:
            return ids.count
        return index.sequence_offsets.at(sequence) // ids.dtype.itemsize

    first, after = index.first_sequences.read(document, document + 2).tolist()
    if 0 <= first <= after <= sequences:
        start = start_of(first)
        end = start_of(after)
        length = index.sequence_lengths.read(first, after).sum()
        if 0 <= start <= end <= ids.count and end - start == length:
            return start, end
    raise Unreadable(f"its .idx is damaged at document {document:,}. {COPY_AGAIN}")


def _item_span(offsets: Array, item: int, ids: Array) -> tuple[int, int]:
    bounds, odd_bytes = np.divmod(offsets.read(item, item + 2) - offsets.end, ids.dtype.itemsize)
    start, end = bounds.tolist()
    if odd_bytes.any() or not 0 <= start <= end <= ids.count:
        raise Unreadable(
            f"its item {item:,} is no array of {ids.dtype.name}. It is damaged, or --token-dtype "
            "is wrong."
        )
    return start, end


def _document_bounds(
    ids: Array, share: range, separators: list[int], keeps_opening: bool
) -> Iterator[int]:
    """Yields the starts of the documents that begin in a range, and then the end of the last.

    A document begins after a run of separators. `keeps_opening` gives the first document the run
    that opens the file.
    """
    first_text = next((n for n in range(ids.count) if ids.at(n) not in separators), ids.count)
    last_start = None
    if 0 in share:
        last_start = 0 if keeps_opening else first_text
        yield last_start
    for position in range(max(share.start, first_text + 1), ids.count, BLOCK):
        if last_start is not None:
            _check_length(last_start, position)
        elif position >= share.stop:
            return
        is_separator = np.isin(ids.read(position - 1, position + BLOCK), separators)
        starts = np.flatnonzero(is_separator[:-1] & ~is_separator[1:]) + position
        for start in starts.tolist():
            yield start
            if start >= share.stop:
                return
            last_start = start
    yield ids.count


def _check_length(start: int, end: int) -> None:
    if end - start > limits.RECORD_IDS:
        raise Unreadable(
            f"the document from token {start:,} on has over {limits.RECORD_IDS:,} ids. End each "
            "with the tokenizer's end-of-text id, or divide the file."
        )
