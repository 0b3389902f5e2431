"""Finds windows among the rows that vLLM has fed, without fetching anything from the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import sent_to


def rows_before_targets(
    ids: Tensor, positions: Tensor, windows: Sequence[Window]
) -> tuple[Tensor, Tensor]:
    """And whether each window lies there in one piece."""
    fed = [window.ids[:-1] for window in windows]
    owners, wanted_ids, wanted_positions, before_targets = (
        sent_to(ids.device, values)
        for values in (
            np.repeat(np.arange(len(fed)), [len(one) for one in fed]),
            np.concatenate(fed),
            np.concatenate([np.arange(len(one)) for one in fed]),
            np.flatnonzero(np.concatenate([window.targets[1:] for window in windows])),
        )
    )
    # A row less its position is where its sequence starts, and there the sequence's hash is summed.
    firsts = (torch.arange(len(ids), device=ids.device) - positions).clamp(0, len(ids) - 1)
    hashes = torch.zeros_like(ids).index_add_(0, firsts, _mixed(ids, positions))
    wanted = ids.new_zeros(len(fed)).index_add_(0, owners, _mixed(wanted_ids, wanted_positions))
    starts = (wanted[:, None] == hashes).byte().argmax(1)
    rows = (starts[owners] + wanted_positions).clamp(max=len(ids) - 1)
    is_found = ((ids[rows] == wanted_ids) & (positions[rows] == wanted_positions)).all()
    return rows[before_targets], is_found


def _mixed(ids: Tensor, positions: Tensor) -> Tensor:
    bits = (ids << 32) + positions + 1
    for odd in 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D:
        bits = (bits ^ (bits >> 29)) * odd
    return bits ^ (bits >> 32)
