"""The output head, applied in tiles so that window × vocabulary logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# Positions × vocabulary entries. A CPU's tile stays in cache; a GPU's keeps the device busy.
_TILES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def tiles(self, hidden: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Float32 logits for successive ranges of the vocabulary, with each range's first id."""
        step = _TILES[hidden.device.type][1]
        for first in range(0, len(self.weight), step):
            bias = None if self.bias is None else self.bias[first : first + step]
            weight = self.weight[first : first + step]
            logits = torch.nn.functional.linear(hidden, weight, bias).float()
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
