"""The output head, applied in tiles so that window × vocabulary logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_eval.engines import cpu

# Positions × vocabulary entries. A CPU's tile stays in cache; a GPU's keeps the device busy.
_TILES = {"cpu": (1024, 2048), "cuda": (4096, 4096)}


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def tiles(self, hidden: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Float32 logits for successive ranges of the vocabulary, with each range's first id."""
        step = _TILES[hidden.device.type][1]
        # Packing the states, and not the weights, takes no memory to speak of.
        by_states = cpu.packed(hidden) if cpu.can_pack(hidden) else None
        for first in range(0, len(self.weight), step):
            weight = self.weight[first : first + step]
            logits = (by_states(weight, None).T if by_states else hidden @ weight.T).float()
            if self.bias is not None:
                logits.add_(self.bias[first : first + step])
            if self.scale != 1:
                logits.mul_(self.scale)
            if self.soft_cap:
                logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
            yield first, logits

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """ln p of each target, from the final hidden state before it."""
        rows = _TILES[hidden.device.type][0]
        blocks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([target_logprobs(self.tiles(states), ids) for states, ids in blocks])

    def matches(self, hidden: Tensor, own_logits: Callable[[float], Tensor]) -> bool:
        """Whether it gives the model's own logits for these states, times any gain."""
        largest = float(torch.nn.functional.linear(hidden, self.weight).abs().max())
        # A cap or clamp that we do not know of shows only on large logits.
        for gain in (1, 100 / max(largest, 1e-3)):
            logits = torch.cat([tile for _, tile in self.tiles(hidden * gain)], dim=-1)
            if not agree(logits, own_logits(gain).float(), hidden.dtype):
                return False
        return True


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """To within the rounding of the model's dtype."""
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    is_alike = found.shape == expected.shape
    return is_alike and bool((found - expected).norm() <= tolerance * expected.norm())


def target_logprobs(tiles: Iterator[tuple[int, Tensor]], targets: Tensor) -> Tensor:
    """Reduces tiles with a running log-sum-exp, and overwrites them on the way."""
    chosen = torch.full(targets.shape, torch.nan, device=targets.device)
    # Finite, so that a tile whose logits are all masked with −∞ adds nothing rather than NaN.
    peak = torch.full_like(chosen, torch.finfo(torch.float32).min)
    total = torch.zeros_like(chosen)
    for first, logits in tiles:
        column = (targets - first).clamp(0, logits.shape[1] - 1)
        chosen = torch.where(
            column + first == targets, logits.gather(1, column[:, None])[:, 0], chosen
        )
        higher = torch.maximum(peak, logits.amax(1))
        total = total * (peak - higher).exp() + logits.sub_(higher[:, None]).exp_().sum(1)
        peak = higher
    return chosen - peak - total.log()
