"""Feeds a tree of windows as one row, with a mask that shows each token its own ancestors alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_eval.engines.head import sent_to
from ray_eval.engines.prefixes import Branch

Ints = NDArray[np.int64]

# A longer row shares more and pads less, and its attention costs more.
_SHORTEST_ROW, _TIMES_THE_PREFIX, _LONGEST_ROW = 192, 3, 4096
_LOCAL_ATTENTION = "sliding_window", "attention_chunk_size", "window_size"


class Row(NamedTuple):
    ids: Ints
    positions: Ints
    ends: Ints
    """For each token, where those that descend from it end."""
    places: Ints
    """Before the targets, branch by branch."""
    targets: Ints


def usual_length(first: Branch) -> int:
    return min(max(_SHORTEST_ROW, _TIMES_THE_PREFIX * int(first.places[0])), _LONGEST_ROW)


def longest_row(config: Any, longest_window: int) -> int:
    """The mask takes the place of a local one, so no row may be long enough to need that."""
    spans = (getattr(config, name, None) for name in _LOCAL_ATTENTION)
    return min(
        [longest_window - 1, *(span for span in spans if isinstance(span, int) and span > 0)]
    )


def row_of(tree: Sequence[Branch]) -> Row:
    size = sum(len(branch.fed) - branch.shared for branch in tree)
    ids, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    path, filled, places = np.zeros(0, np.int64), 0, []
    for branch in tree:
        own = np.arange(filled, filled := filled + len(branch.fed) - branch.shared)
        ids[own], positions[own] = branch.fed[branch.shared :], np.arange(len(own)) + branch.shared
        path = np.append(path[: branch.shared], own)
        ends[path] = filled
        places.append(path[branch.places])
    targets = [branch.window.ids[branch.window.targets] for branch in tree]
    return Row(ids, positions, ends, np.concatenate(places), np.concatenate(targets))


def inputs_of(
    rows: Sequence[Row], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """The ids, the places through the batch, the targets, and the model's further arguments."""
    width = max(len(row.ids) for row in rows)
    table = np.zeros((3, len(rows), width), np.int64)
    table[2] = np.arange(1, width + 1)  # padding sees itself alone
    for number, row in enumerate(rows):
        table[:, number, : len(row.ids)] = row[:3]
    ids, positions, ends = sent_to(device, table)
    places = np.concatenate([row.places + number * width for number, row in enumerate(rows)])
    at = torch.arange(width, device=device)
    is_hidden = (at[:, None] < at) | (at[:, None] >= ends[:, None, None, :])
    mask = is_hidden.to(dtype) * torch.finfo(dtype).min
    targets = np.concatenate([row.targets for row in rows])
    more = {"position_ids": positions, "attention_mask": mask}
    return ids, sent_to(device, places), sent_to(device, targets), more
