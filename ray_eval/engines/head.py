"""The output head, applied in tiles so that window × vocabulary logits never exist."""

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
_CPU_TILE, _GPU_TILE = (1024, 2048), (4096, 4096)

Tiles = Iterator[tuple[int, Tensor]]
"""Float32 logits for successive ranges of the vocabulary, with each range's first id."""
Gather = Callable[[Tensor], Tensor]
"""Stacks the float32 tensors with which the ranks call it. Every rank must call it."""
Reducer = Callable[[Tiles, Tensor, Gather], Tensor]
"""Makes a row for each target, and may overwrite the tiles. These are only one rank's."""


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
    """The rows that all the ranks have together, if there are several."""
    gather: Gather = one_rank

    @property
    def vocabulary(self) -> int:
        return self.whole or len(self.weight)

    @property
    def end(self) -> int:
        return self.first + len(self.weight)

    def part(self, first: int, end: int, gather: Gather) -> Self:
        bias = None if self.bias is None else self.bias[first:end]
        rows = replace(self, weight=self.weight[first:end], bias=bias)
        return replace(rows, first=first, whole=self.vocabulary, gather=gather)

    def tiles(self, hidden: Tensor, start: int = 0, stop: int | None = None) -> Tiles:
        step, stop = _tile(hidden)[1], min(stop or self.end, self.end)
        times_states = _product_with(hidden)
        for first in range(max(start, self.first), stop, step):
            rows = slice(first - self.first, min(first + step, stop) - self.first)
            logits = times_states(self.weight[rows])
            if self.bias is not None:
                logits.add_(self.bias[rows])
            if self.scale != 1:
                logits.mul_(self.scale)
            if self.soft_cap:
                logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
            yield first, logits

    def reduce(self, hidden: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
        """A row for each target, from the final hidden state before it."""
        rows = rows_at_once(hidden)
        blocks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([reducer(self.tiles(states), ids, self.gather) for states, ids in blocks])

    def on_all_ranks_or_none(self, prepare: Callable[[], T]) -> T:
        """A rank that failed alone would leave the others waiting for it for ever."""

        def worst_of(fault: int) -> float:
            return float(self.gather(sent_to(self.weight.device, [fault]).float()).max())

        try:
            made = prepare()
        except Exception as error:
            worst_of(1 + is_out_of_memory(error))
            raise
        if fault := worst_of(0):
            raise RuntimeError("another rank " + ("ran out of memory" if fault > 1 else "failed"))
        return made

    def matches(self, hidden: Tensor, own_logits: Callable[[float], Tensor]) -> bool:
        """Whether it gives the model's own logits for these states, times any gain."""
        sizes = torch.nn.functional.linear(hidden, self.weight).abs().float().flatten()
        largest = float(self.gather(torch.cat([sizes, sizes.new_zeros(1)]).amax()[None]).max())
        # A cap or clamp that we do not know of shows only on large logits.
        owns = {gain: own_logits(gain) for gain in (1, 100 / max(largest, 1e-3))}
        for gain, own in owns.items() if len(self.weight) else ():
            logits = torch.cat([tile for _, tile in self.tiles(hidden * gain)], dim=-1)
            part = own[:, self.first : self.end].to(logits)
            if own.shape[1] != self.vocabulary or not agree(logits, part, hidden.dtype):
                return False
        return True


def reduce_whole(logits: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
    return reducer(iter([(0, logits.float())]), targets, one_rank)


def sent_to(device: torch.device, values: ArrayLike) -> Tensor:
    """A plain copy would make the host wait for all that the device has yet to do."""
    return torch.tensor(values).to(device, non_blocking=True)


def _product_with(hidden: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives float32 logits. Rounding them to 16 bits would cost more than quantizing to 8 does."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return lambda weight: torch.mm(hidden, weight.T, out_dtype=torch.float32)
    if not cpu.can_pack(wide := hidden.float()):
        return lambda weight: wide @ weight.float().T
    # Packing the states, and not the weights, takes no memory to speak of.
    by_states = cpu.packed(wide)
    return lambda weight: by_states(weight.float(), None).T


def rows_at_once(hidden: Tensor) -> int:
    return _tile(hidden)[0]


def _tile(hidden: Tensor) -> tuple[int, int]:
    return _CPU_TILE if hidden.is_cpu else _GPU_TILE


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """To within the rounding of the model's dtype."""
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    is_alike = found.shape == expected.shape
    return is_alike and bool((found - expected).norm() <= tolerance * expected.norm())


def target_logprobs(tiles: Tiles, targets: Tensor, gather: Gather) -> Tensor:
    softmax = RunningSoftmax(targets)
    for first, logits in tiles:
        softmax.add(first, logits)
    softmax.merge(gather)
    return softmax.logprobs()


class RunningSoftmax:
    """Reduces tiles of logits with a running log-sum-exp."""

    def __init__(self, targets: Tensor, *, finds_top: bool = False) -> None:
        self.finds_top, self._targets = finds_top, targets
        self.chosen = torch.full(targets.shape, torch.nan, device=targets.device)
        # Finite, so that a tile whose logits are all masked with −∞ adds nothing rather than NaN.
        self.peak = torch.full_like(self.chosen, torch.finfo(torch.float32).min)
        self.total = torch.zeros_like(self.chosen)
        self.top = torch.zeros_like(targets)

    def add(self, first: int, logits: Tensor) -> Tensor:
        """Overwrites the tile with exp(logit − peak). Returns what earlier sums shrink by."""
        column = (self._targets - first).clamp(0, logits.shape[1] - 1)
        here = logits.gather(1, column[:, None])[:, 0]
        self.chosen = torch.where(column + first == self._targets, here, self.chosen)
        higher = torch.maximum(self.peak, logits.amax(1))
        if self.finds_top:
            self.top = _with_tops(self.top, higher > self.peak, first, logits)
        shrinkage = (self.peak - higher).exp()
        self.total = self.total * shrinkage + logits.sub_(higher[:, None]).exp_().sum(1)
        self.peak = higher
        return shrinkage

    def merge(self, gather: Gather) -> Tensor:
        """Takes in the other ranks' tiles. Returns what this rank's sums shrink by."""
        own = torch.stack([self.chosen, self.peak, self.total, self.top.float()])
        chosen, peaks, totals, tops = gather(own).unbind(1)
        higher, highest_rank = peaks.max(0)
        self.chosen = functools.reduce(torch.fmax, chosen)  # all but one are NaN
        self.total = (totals * (peaks - higher).exp()).sum(0)
        self.top = tops.gather(0, highest_rank[None])[0].long()
        shrinkage, self.peak = (self.peak - higher).exp(), higher
        return shrinkage

    def logprobs(self) -> Tensor:
        return self.chosen - self.peak - self.total.log()

    def log_total(self) -> Tensor:
        """In float64, since two of these are subtracted."""
        return self.peak.double() + self.total.double().log()


def _with_tops(top: Tensor, is_beaten: Tensor, first: int, logits: Tensor) -> Tensor:
    if not logits.is_cpu:  # picking out rows would make the host wait
        return torch.where(is_beaten, first + logits.argmax(1), top)
    # A CPU's argmax is slow, and few rows need it after the first tiles.
    return top.index_put((is_beaten,), first + logits[is_beaten].argmax(1))
