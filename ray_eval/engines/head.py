"""Applies the output head in tiles, so that window × vocabulary logits never exist."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines import cpu

T = TypeVar("T")

# Positions × vocabulary entries. A CPU's tile stays in cache; a GPU's keeps the device busy.
_CPU_TILE = (1024, 2048)
_GPU_TILE = (4096, 4096)
_WHOLE_ROWS_AT_ONCE = 256  # of a model's own logits, which are copied to float32
_LARGE_LOGIT = 100  # a cap or clamp that we do not know of shows at this size
_READY, _FAILED, _OUT_OF_MEMORY = range(3)

Tiles = Iterator[tuple[int, Tensor]]
"""Yields float32 logits for successive ranges of the vocabulary, with each range's first id."""
Gather = Callable[[Tensor], Tensor]
"""Stacks the float32 tensors with which the ranks call it. Every rank must call it."""
Reducer = Callable[[Tiles, Tensor, Gather], Tensor]
"""Makes a row for each target. It gets only its own rank's tiles, and may overwrite them."""


def one_rank(tensor: Tensor) -> Tensor:
    return tensor[None]


@dataclass(frozen=True, eq=False)
class Head:
    """Under tensor parallelism each rank has one, with the rows from `first` on."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    first: int = 0
    whole: int | None = None
    """Counts the rows of all the ranks together, if there are several ranks."""
    gather: Gather = one_rank
    is_by_row: bool = False
    """Lays tiles out as an engine's own logits are. Mixing two layouts is slow on a CPU."""

    @property
    def vocabulary(self) -> int:
        return self.whole or len(self.weight)

    @property
    def end(self) -> int:
        return self.first + len(self.weight)

    def part(self, first: int, end: int, gather: Gather) -> Self:
        """Returns the part that a rank would hold."""
        return replace(
            self,
            weight=self.weight[first:end],
            bias=None if self.bias is None else self.bias[first:end],
            first=first,
            whole=self.vocabulary,
            gather=gather,
        )

    def tiles(self, hidden: Tensor, start: int = 0, stop: int | None = None) -> Tiles:
        """Yields the logits of this rank's ids between `start` and `stop`."""
        start = max(start, self.first)
        stop = min(stop or self.end, self.end)
        step = _tile(hidden)[1]
        times_states = _product_with(hidden, self.is_by_row)
        for first in range(start, stop, step):
            rows = slice(first - self.first, min(first + step, stop) - self.first)
            logits = times_states(self.weight[rows])
            if self.bias is not None:
                logits.add_(self.bias[rows])
            if self.scale != 1:
                logits.mul_(self.scale)
            if self.soft_cap:
                logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
            yield first, logits

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns all of this rank's logits at once."""
        return torch.cat([tile for _, tile in self.tiles(hidden)], dim=1)

    def reduce(self, hidden: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
        """Returns a row for each target, given the final hidden state before it."""
        rows = rows_at_once(hidden)
        blocks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([reducer(self.tiles(states), ids, self.gather) for states, ids in blocks])

    def on_all_ranks_or_none(self, prepare: Callable[[], T]) -> T:
        """Raises on every rank if `prepare` fails on one, which the others would wait for."""

        def worst_of_ranks(status: int) -> int:
            return int(self.gather(sent_to(self.weight.device, [status]).float()).max())

        try:
            prepared = prepare()
        except Exception as error:
            worst_of_ranks(_OUT_OF_MEMORY if is_out_of_memory(error) else _FAILED)
            raise
        worst = worst_of_ranks(_READY)
        if worst == _OUT_OF_MEMORY:
            raise RuntimeError("another rank ran out of memory")
        if worst == _FAILED:
            raise RuntimeError("another rank failed")
        return prepared

    def matches(self, hidden: Tensor, own_logits: Callable[[float], Tensor]) -> bool:
        """Tells whether it gives the model's own logits, for these states and for magnified ones.

        `own_logits` gets the factor by which the states are multiplied.
        """
        sizes = torch.nn.functional.linear(hidden, self.weight).abs().float().flatten()
        largest_here = torch.cat([sizes, sizes.new_zeros(1)]).amax()
        largest = float(self.gather(largest_here[None]).max())
        # Every rank must make both calls, even one that has no rows or finds a difference.
        expected = {gain: own_logits(gain) for gain in (1, _LARGE_LOGIT / max(largest, 1e-3))}
        if len(self.weight) == 0:
            return True
        for gain, own in expected.items():
            found = self.logits(hidden * gain)
            part = own[:, self.first : self.end].to(found)
            if own.shape[1] != self.vocabulary or not agree(found, part, hidden.dtype):
                return False
        return True


@dataclass(frozen=True)
class NoWeights:
    """Stands for the head where an engine has applied it: the states are the logits already."""

    vocabulary: int
    gather: Gather = one_rank

    def tiles(self, logits: Tensor, start: int = 0, stop: int | None = None) -> Tiles:
        stop = stop or self.vocabulary
        step = _tile(logits)[1]
        for first in range(start, stop, step):
            yield first, logits[:, first : min(first + step, stop)]


def reduce_whole(logits: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
    """Reduces rows of logits over the whole vocabulary, as one tile."""
    return reducer(iter([(0, logits.float())]), targets, one_rank)


def reduce_tiled(logits: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
    """Reduces an engine's own float32 logits, which it overwrites."""
    return reducer(NoWeights(logits.shape[1]).tiles(logits), targets, one_rank)


def reduce_at(logits: Tensor, places: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
    """Reduces a model's own logits for a batch, at places in the flattened batch."""
    rows = logits.flatten(0, 1)
    blocks = zip(
        places.to(rows.device).split(_WHOLE_ROWS_AT_ONCE),
        targets.to(rows.device).split(_WHOLE_ROWS_AT_ONCE),
        strict=True,
    )
    return torch.cat([reduce_whole(rows[block], ids, reducer) for block, ids in blocks])


def sent_to(device: torch.device, values: ArrayLike) -> Tensor:
    """Copies values to the device without making the host wait for the device's queue."""
    return torch.tensor(values).to(device, non_blocking=True)


def _product_with(hidden: Tensor, is_by_row: bool) -> Callable[[Tensor], Tensor]:
    """Gives float32 logits. Rounding them to 16 bits would cost more than quantizing to 8 does."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return lambda weight: torch.mm(hidden, weight.T, out_dtype=torch.float32)
    wide = hidden.float()
    if not cpu.can_pack(wide) or (is_by_row and cpu.prefers_mkl()):
        return lambda weight: wide @ weight.float().T
    if is_by_row:
        return lambda weight: cpu.packed(weight.float())(wide, None)
    # Packing the states, and not the weights, takes hardly any memory.
    times_states = cpu.packed(wide)
    return lambda weight: times_states(weight.float(), None).T


def rows_at_once(hidden: Tensor) -> int:
    return _tile(hidden)[0]


def _tile(hidden: Tensor) -> tuple[int, int]:
    return _CPU_TILE if hidden.is_cpu else _GPU_TILE


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Tells whether two tensors are equal to within the rounding of the model's dtype."""
    if found.shape != expected.shape:
        return False
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    return bool((found - expected).norm() <= tolerance * expected.norm())


def target_logprobs(tiles: Tiles, targets: Tensor, gather: Gather) -> Tensor:
    softmax = RunningSoftmax(targets)
    for first, logits in tiles:
        softmax.add(first, logits)
    softmax.merge(gather)
    return softmax.logprobs()


class RunningSoftmax:
    """Reduces tiles of logits with a running log-sum-exp."""

    def __init__(self, targets: Tensor, *, finds_top: bool = False) -> None:
        self.finds_top = finds_top
        self._targets = targets
        self.chosen = torch.full(targets.shape, torch.nan, device=targets.device)
        # It is finite, so that a tile whose logits are all −∞ adds nothing, rather than NaN.
        self.peak = torch.full_like(self.chosen, torch.finfo(torch.float32).min)
        self.total = torch.zeros_like(self.chosen)
        self.top = torch.zeros_like(targets)

    def add(self, first: int, logits: Tensor) -> Tensor:
        """Overwrites the tile with exp(logit − peak). Returns the factor for earlier sums."""
        column = (self._targets - first).clamp(0, logits.shape[1] - 1)
        here = logits.gather(1, column[:, None])[:, 0]
        self.chosen = torch.where(column + first == self._targets, here, self.chosen)
        peak = torch.maximum(self.peak, logits.amax(1))
        if self.finds_top:
            self.top = _with_tops(self.top, peak > self.peak, first, logits)
        shrinkage = (self.peak - peak).exp()
        self.total = self.total * shrinkage + logits.sub_(peak[:, None]).exp_().sum(1)
        self.peak = peak
        return shrinkage

    def merge(self, gather: Gather) -> Tensor:
        """Takes in the other ranks' tiles. Returns the factor for this rank's sums."""
        own = torch.stack([self.chosen, self.peak, self.total, self.top.float()])
        chosen, peaks, totals, tops = gather(own).unbind(1)
        peak, highest_rank = peaks.max(0)
        self.chosen = functools.reduce(torch.fmax, chosen)  # all but one are NaN
        self.total = (totals * (peaks - peak).exp()).sum(0)
        self.top = tops.gather(0, highest_rank[None])[0].long()
        shrinkage = (self.peak - peak).exp()
        self.peak = peak
        return shrinkage

    def logprobs(self) -> Tensor:
        return self.chosen - self.peak - self.total.log()

    def log_total(self) -> Tensor:
        """Returns the log-sum-exp in float64, since two of these are subtracted."""
        return self.peak.double() + self.total.double().log()


def _with_tops(top: Tensor, is_beaten: Tensor, first: int, logits: Tensor) -> Tensor:
    if not logits.is_cpu:  # picking out rows would make the host wait
        return torch.where(is_beaten, first + logits.argmax(1), top)
    # A CPU's argmax is slow, and few rows need it after the first tiles.
    return top.index_put((is_beaten,), first + logits[is_beaten].argmax(1))
