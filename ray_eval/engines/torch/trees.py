"""Feeds a tree of windows as one row, with a mask that shows each token only its ancestors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines import torch_private
from ray_eval.engines.base import Scores, Window
from ray_eval.engines.batches import Batch, Batcher
from ray_eval.engines.head import agree, sent_to
from ray_eval.engines.prefixes import (
    Branch,
    Ints,
    Score,
    as_given,
    in_order,
    in_trees,
    shares_correctly,
)

# A longer row shares more and pads less, but its attention costs more.
_SHORTEST_ROW = 192
_TIMES_THE_PREFIX = 3
_LONGEST_ROW = 4096
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")
_SAMPLE_TOKENS = 24
_TILE = 64


class _Row(NamedTuple):
    ids: Ints
    positions: Ints
    ends: Ints
    """Says, for each token, where the tokens that descend from it end."""
    places: Ints
    """Has the index of the token before each target, branch by branch."""
    targets: Ints


@dataclass(frozen=True)
class TreeScorer:
    """Scores windows on a Transformers model, and feeds each common prefix once."""

    compute: Callable[..., Tensor]
    """Gives log-probs, as in `Batcher.rows`. Its keyword arguments are for the forward pass."""
    ordinary: Score
    """Scores the windows that are too long for a row."""
    batcher: Batcher
    dtype: torch.dtype
    longest_row: int
    _verdicts: dict[int, bool] = field(default_factory=dict)
    """Says, for each length that has been tried, whether a row that long scores correctly."""

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        short = [window for window in windows if self._fits(window)]
        long = [window for window in windows if not self._fits(window)]
        trees = self._trees_of(short)
        if not trees or not self._is_correct_at(max(map(_length_of, trees)), short):
            return self.ordinary(windows)
        of_short = iter(self._score_trees(trees))
        of_long = iter(self.ordinary(long) if long else [])
        return [next(of_short if self._fits(window) else of_long) for window in windows]

    def is_correct(self, vocabulary: int) -> bool:
        """Tells whether the model takes such a mask, and then scores as it does without one."""
        length = min(self.longest_row // 4, _SAMPLE_TOKENS)
        if length < 2 or not self.batcher.pads:
            return False

        def sharing(windows: Sequence[Window]) -> list[Scores]:
            return self._score_trees(self._trees_of(windows))

        return _passes(
            lambda: shares_correctly(sharing, self.ordinary, vocabulary, length, length, self.dtype)
        )

    def _is_correct_at(self, length: int, windows: Sequence[Window]) -> bool:
        """Tries a row of this length, unless an earlier trial tells.

        A model may go by a token's place in the row, and only past some place, as Llama 4 does.
        No config says so in general, so no row is longer than one that has been tried.
        """
        length = max(length, min(self.longest_row, _SAMPLE_TOKENS))
        for tried, verdict in self._verdicts.items():
            if verdict and length <= tried:
                return True
            if not verdict and length >= tried:
                return False
        vocabulary = max(int(window.ids.max()) for window in windows) + 1
        ids = np.random.default_rng(0).integers(vocabulary, size=2 * length)
        self._verdicts[length] = _passes(
            lambda: self._ignores_place(ids, length) and self._reaches_across(ids, length)
        )
        return self._verdicts[length]

    def _ignores_place(self, ids: Ints, length: int) -> bool:
        """Tells whether pairs of tokens score past the end of such a row as they do in short rows.

        Both batches have the same tokens in the same order, in whole tiles, so kernels round
        nearly every pair alike. That shows a slight effect even in 16 bits.
        """
        count = length // _TILE + 2
        triples = np.resize(ids, (count, _TILE // 2, 3))
        is_target = np.array([False, False, True])
        tiles = [[Branch(0, Window(triple, is_target), 0) for triple in tile] for tile in triples]
        together = self._score_batch([_row_of([pair for tile in tiles for pair in tile])])
        apart = self._score_batch([_row_of(tile) for tile in tiles])
        return bool((together - apart)[-_TILE // 2 :].abs().median() <= 1e-4)

    def _reaches_across(self, ids: Ints, length: int) -> bool:
        """Tells whether a window that fills most of a row, and an ending after it, score right."""
        size = min(length // 4, _SAMPLE_TOKENS)  # of the prefix, and of what is scored of each
        windows = []
        for own in ids[: length - size + 1], np.append(ids[:size], ids[-size - 1 :]):
            windows.append(Window(own, np.arange(len(own)) >= len(own) - size))
        long, short = windows
        found = self._score_batch([_row_of([Branch(0, long, 0), Branch(1, short, size)])])
        expected = torch.tensor(np.concatenate([one["logprob"] for one in self.ordinary(windows)]))
        mean = expected.mean()  # which would hide a difference
        return agree(found - mean, expected - mean, self.dtype)

    def _fits(self, window: Window) -> bool:
        return len(window.ids) <= self.longest_row

    def _trees_of(self, windows: Sequence[Window]) -> list[list[Branch]]:
        return list(in_trees(in_order(windows), _usual_length, self.longest_row))

    def _score_trees(self, trees: list[list[Branch]]) -> list[Scores]:
        rows = [_row_of(tree) for tree in trees]
        batches = list(self.batcher.batches([len(row.ids) for row in rows]))
        branches = []
        for batch in batches:
            for index in batch:
                branches += trees[index]
        return as_given(branches, self._score_batches(rows, batches).numpy())

    def _score_batch(self, rows: list[_Row]) -> Tensor:
        return self._score_batches(rows, [list(range(len(rows)))])

    def _score_batches(self, rows: list[_Row], batches: list[Batch]) -> Tensor:
        def run(batch: Batch) -> Tensor:
            return self._score_rows([rows[index] for index in batch])

        return torch.cat(self.batcher.run_all(run, batches)).cpu()

    def _score_rows(self, rows: list[_Row]) -> Tensor:
        device = self.batcher.device
        width = max(len(row.ids) for row in rows)
        table = np.zeros((3, len(rows), width), np.int64)
        table[2] = np.arange(1, width + 1)  # padding sees only itself
        for number, row in enumerate(rows):
            table[:, number, : len(row.ids)] = row.ids, row.positions, row.ends
        ids, positions, ends = sent_to(device, table)

        key = torch.arange(width, device=device)
        query = key[:, None]
        is_hidden = (query < key) | (query >= ends[:, None, None, :])
        mask = is_hidden.to(self.dtype) * torch.finfo(self.dtype).min

        places = np.concatenate([row.places + number * width for number, row in enumerate(rows)])
        targets = np.concatenate([row.targets for row in rows])
        return self.compute(
            ids,
            sent_to(device, places),
            sent_to(device, targets),
            position_ids=positions,
            attention_mask=mask,
        )


def longest_row(config: Any, longest_window: int) -> int:
    """Returns the most tokens that a row may have, or 0 if the model must not get our mask."""
    # Flash attention would read it as a mask of padding, and could leave the GPU unusable.
    if "flash" in torch_private.attention_implementation(config):
        return 0
    # The mask replaces a local one, so no row may be long enough to need that.
    limit = longest_window - 1
    for name in _LOCAL_ATTENTION:
        span = getattr(config, name, None)
        if isinstance(span, int) and span > 0:
            limit = min(limit, span)
    return limit


def _passes(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except Exception as error:  # a model that takes no such mask fails in many ways
        # These may strike one rank alone, which must not go on as if the others had failed too.
        if is_out_of_memory(error) or isinstance(error, torch.distributed.DistError):
            raise
        return False


def _usual_length(first: Branch) -> int:
    prefix = int(first.places[0])
    return min(max(_SHORTEST_ROW, _TIMES_THE_PREFIX * prefix), _LONGEST_ROW)


def _length_of(tree: Sequence[Branch]) -> int:
    return sum(len(branch.fed) - branch.shared for branch in tree)


def _row_of(tree: Sequence[Branch]) -> _Row:
    ids, positions, ends = np.empty((3, _length_of(tree)), np.int64)
    path = np.zeros(0, np.int64)  # where in the row each token of the present branch lies
    places = []
    start = 0
    for branch in tree:
        end = start + len(branch.fed) - branch.shared
        ids[start:end] = branch.fed[branch.shared :]
        positions[start:end] = np.arange(branch.shared, len(branch.fed))
        path = np.append(path[: branch.shared], np.arange(start, end))
        ends[path] = end
        places.append(path[branch.places])
        start = end
    targets = [branch.window.ids[branch.window.targets] for branch in tree]
    return _Row(ids, positions, ends, np.concatenate(places), np.concatenate(targets))
