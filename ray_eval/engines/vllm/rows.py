"""Finds windows among the rows that vLLM has fed, without fetching anything from the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import sent_to
from ray_eval.engines.prefixes import Branch

Ints = NDArray[np.int64]


class Wanted(NamedTuple):
    """Runs of tokens that were fed in one piece, and where in them the targets' states lie."""

    runs: list[Ints]
    firsts: Ints
    """The position of each run's first token."""
    run_of_target: Ints
    """−1 where none has it."""
    place_of_target: Ints
    """As a position."""
    targets: Ints
    is_shared: bool
    """Whether runs may follow cached tokens. Equal ones then need not have equal states."""


def whole(windows: Sequence[Window]) -> Wanted:
    places = [np.flatnonzero(window.targets[1:]) for window in windows]
    runs = np.repeat(np.arange(len(windows)), list(map(len, places)))
    fed, firsts = [window.ids[:-1] for window in windows], np.zeros(len(windows), np.int64)
    return Wanted(fed, firsts, runs, np.concatenate(places), _targets(windows), False)


def leaves_of(tree: Sequence[Branch]) -> list[Branch]:
    """Those that have to be fed, since the next does not go on from them."""
    following = [*(branch.shared for branch in tree[1:]), 0]
    return [one for one, shared in zip(tree, following, strict=True) if shared < len(one.fed)]


def after_cache(tree: Sequence[Branch], cached: Sequence[int]) -> Wanted:
    """`cached` has, for each of its leaves, the tokens that vLLM did not compute again."""
    leaves = leaves_of(tree)
    numbers = {leaf.number: number for number, leaf in enumerate(leaves)}
    # For each position of the present branch, the run that computed it.
    owners, waiting, found = np.zeros(0, np.int64), list[Branch](), []
    for branch in tree:
        owners = owners[: branch.shared]
        waiting.append(branch)
        if (number := numbers.get(branch.number)) is not None:
            owners = np.append(owners, np.full(len(branch.fed) - len(owners), -1))
            owners[cached[number] :] = number
            found += [owners[one.places] for one in waiting]
            waiting = []
    runs = [leaf.fed[first:] for leaf, first in zip(leaves, cached, strict=True)]
    places = np.concatenate([branch.places for branch in tree])
    targets = _targets([branch.window for branch in tree])
    return Wanted(runs, np.array(cached), np.concatenate(found), places, targets, True)


def rows_before_targets(ids: Tensor, positions: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """And for each target whether its run was found, and told apart from others."""
    sizes = np.array([len(run) for run in wanted.runs])
    own = [np.arange(size) + first for size, first in zip(sizes, wanted.firsts, strict=True)]
    mixed = _mixed(*(torch.tensor(np.concatenate(parts)) for parts in (wanted.runs, own)))
    summed = np.add.reduceat(mixed.numpy(), np.cumsum(sizes) - sizes)
    hashes, lengths, firsts, runs, places = (
        sent_to(ids.device, values)
        for values in (summed, sizes, wanted.firsts, wanted.run_of_target, wanted.place_of_target)
    )
    # A run's hash is a sum, so that of the rows from any start is the difference of two.
    before = torch.nn.functional.pad(_mixed(ids, positions).cumsum(0), (1, 0))
    ends = (torch.arange(len(ids), device=ids.device) + lengths[:, None]).clamp(max=len(ids))
    fits = (before[ends] - before[:-1] == hashes[:, None]) & (positions == firsts[:, None])
    is_found = fits.sum(1) == 1 if wanted.is_shared else fits.any(1)
    rows = (fits.byte().argmax(1) - firsts)[runs] + places
    return rows.clamp(0, len(ids) - 1), is_found[runs] & (runs >= 0)


def _targets(windows: Sequence[Window]) -> Ints:
    return np.concatenate([window.ids[window.targets] for window in windows])


def _mixed(ids: Tensor, positions: Tensor) -> Tensor:
    bits = (ids << 32) + positions + 1
    for odd in 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D:
        bits = (bits ^ (bits >> 29)) * odd
    return bits ^ (bits >> 32)
