"""The output head, applied in tiles so that window × vocabulary logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_eval.engines import cpu

# Positions × vocabulary entries. A CPU's tile stays in cache; a GPU's keeps the device busy.
_TILES = {"cpu": (1024, 2048), "cuda": (4096, 4096)}

Tiles = Iterator[tuple[int, Tensor]]
"""Float32 logits for successive ranges of the vocabulary, with each range's first id."""
Reducer = Callable[[Tiles, Tensor], Tensor]
"""Makes a row for each target, and may overwrite the tiles."""


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def tiles(self, hidden: Tensor, start: int = 0, stop: int | None = None) -> Tiles:
        step = _TILES[hidden.device.type][1]
        times_states = _product_with(hidden)
        for first in range(start, stop or len(self.weight), step):
            weight = self.weight[:stop][first : first + step]
            logits = times_states(weight)
            if self.bias is not None:
                logits.add_(self.bias[first : first + len(weight)])
            if self.scale != 1:
                logits.mul_(self.scale)
            if self.soft_cap:
                logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
            yield first, logits

    def reduce(self, hidden: Tensor, targets: Tensor, reducer: Reducer) -> Tensor:
        """A row for each target, from the final hidden state before it."""
        rows = rows_at_once(hidden)
        blocks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([reducer(self.tiles(states), ids) for states, ids in blocks])

    def matches(self, hidden: Tensor, own_logits: Callable[[float], Tensor]) -> bool:
        """Whether it gives the model's own logits for these states, times any gain."""
        largest = float(torch.nn.functional.linear(hidden, self.weight).abs().max())
        # A cap or clamp that we do not know of shows only on large logits.
        for gain in (1, 100 / max(largest, 1e-3)):
            logits = torch.cat([tile for _, tile in self.tiles(hidden * gain)], dim=-1)
            if not agree(logits, own_logits(gain).to(logits), hidden.dtype):
                return False
        return True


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
    return _TILES[hidden.device.type][0]


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """To within the rounding of the model's dtype."""
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    is_alike = found.shape == expected.shape
    return is_alike and bool((found - expected).norm() <= tolerance * expected.norm())


def target_logprobs(tiles: Tiles, targets: Tensor) -> Tensor:
    softmax = RunningSoftmax(targets)
    for first, logits in tiles:
        softmax.add(first, logits)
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
        if self.finds_top:  # argmax is slow, and few rows need it after the first tiles
            (rows,) = (higher > self.peak).nonzero(as_tuple=True)
            self.top[rows] = first + logits[rows].argmax(1)
        shrinkage = (self.peak - higher).exp()
        self.total = self.total * shrinkage + logits.sub_(higher[:, None]).exp_().sum(1)
        self.peak = higher
        return shrinkage

    def logprobs(self) -> Tensor:
        return self.chosen - self.peak - self.total.log()

    def log_total(self) -> Tensor:
        """In float64, since two of these are subtracted."""
        return self.peak.double() + self.total.double().log()
