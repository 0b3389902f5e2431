"""Finds windows among the rows that vLLM has fed, without fetching anything from the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import sent_to
from ray_eval.engines.prefixes import Branch, Ints


class Wanted(NamedTuple):
    """Describes runs of tokens that were fed in one piece, and where the targets' states are."""

    runs: list[Ints]
    firsts: Ints
    """Has the position of each run's first token."""
    run_of_target: Ints
    """Is −1 for a target whose state is in no run."""
    position_of_target: Ints
    """Has the position of the state before each target."""
    targets: Ints
    is_shared: bool
    """Is true if runs may follow cached tokens. Equal runs then need not have equal states."""


def whole(windows: Sequence[Window]) -> Wanted:
    """Describes windows that were each fed from their start."""
    positions = [np.flatnonzero(window.targets[1:]) for window in windows]
    return Wanted(
        runs=[window.ids[:-1] for window in windows],
        firsts=np.zeros(len(windows), np.int64),
        run_of_target=np.repeat(np.arange(len(windows)), [len(own) for own in positions]),
        position_of_target=np.concatenate(positions),
        targets=_targets(windows),
        is_shared=False,
    )


def leaves_of(tree: Sequence[Branch]) -> list[Branch]:
    """Returns the branches that have to be fed, since the next one does not continue them."""
    shared_with_next = [branch.shared for branch in tree[1:]] + [0]
    pairs = zip(tree, shared_with_next, strict=True)
    return [branch for branch, shared in pairs if shared < len(branch.fed)]


def after_cache(tree: Sequence[Branch], cached: Sequence[int]) -> Wanted:
    """Describes a tree, given how many tokens of each leaf vLLM took from its cache."""
    leaves = leaves_of(tree)
    run_of_leaf = {leaf.number: run for run, leaf in enumerate(leaves)}
    run_at = np.zeros(0, np.int64)  # the run that computed each position of the present branch
    waiting: list[Branch] = []  # the branches that the next leaf continues
    run_of_target = []
    for branch in tree:
        run_at = run_at[: branch.shared]
        waiting.append(branch)
        if branch.number in run_of_leaf:
            run = run_of_leaf[branch.number]
            run_at = np.append(run_at, np.full(len(branch.fed) - len(run_at), -1))
            run_at[cached[run] :] = run
            run_of_target += [run_at[earlier.places] for earlier in waiting]
            waiting = []
    return Wanted(
        runs=[leaf.fed[first:] for leaf, first in zip(leaves, cached, strict=True)],
        firsts=np.array(cached),
        run_of_target=np.concatenate(run_of_target),
        position_of_target=np.concatenate([branch.places for branch in tree]),
        targets=_targets([branch.window for branch in tree]),
        is_shared=True,
    )


def rows_before_targets(ids: Tensor, positions: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """Returns each target's row, and whether its run was found and told apart from others."""
    device = ids.device
    hashes = sent_to(device, _hashes_of_runs(wanted))
    lengths = sent_to(device, [len(run) for run in wanted.runs])
    firsts = sent_to(device, wanted.firsts)
    runs = sent_to(device, wanted.run_of_target)

    # A run's hash is a sum, so the hash of any range of rows is the difference of two sums.
    sums = torch.nn.functional.pad(_token_hashes(ids, positions).cumsum(0), (1, 0))
    ends = (torch.arange(len(ids), device=device) + lengths[:, None]).clamp(max=len(ids))
    starts_at = (sums[ends] - sums[:-1] == hashes[:, None]) & (positions == firsts[:, None])
    is_found = starts_at.sum(1) == 1 if wanted.is_shared else starts_at.any(1)
    offsets = starts_at.byte().argmax(1) - firsts
    rows = offsets[runs] + sent_to(device, wanted.position_of_target)
    return rows.clamp(0, len(ids) - 1), is_found[runs] & (runs >= 0)


def _targets(windows: Sequence[Window]) -> Ints:
    return np.concatenate([window.ids[window.targets] for window in windows])


def _hashes_of_runs(wanted: Wanted) -> Ints:
    lengths = np.array([len(run) for run in wanted.runs])
    starts = np.cumsum(lengths) - lengths
    ids = np.concatenate(wanted.runs)
    positions = np.arange(len(ids)) + np.repeat(wanted.firsts - starts, lengths)
    hashes = _token_hashes(torch.tensor(ids), torch.tensor(positions))
    return np.add.reduceat(hashes.numpy(), starts)


def _token_hashes(ids: Tensor, positions: Tensor) -> Tensor:
    bits = (ids << 32) + positions + 1
    for odd in 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D:
        bits = (bits ^ (bits >> 29)) * odd
    return bits ^ (bits >> 32)
