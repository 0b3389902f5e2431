"""Loss and entropy at several temperatures, and the top token, from one pass over the logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Engine, Scores, Window, by_window
from ray_eval.engines.head import Gather, RunningSoftmax, Tiles, sent_to

_LOWEST_LOGIT = -1e4  # below the peak; a masked one's −∞ would make 0 × ∞
_LOWEST_EXPONENT = -60  # which adds nothing, and keeps clear of slow denormal numbers


@torch.inference_mode()
def score_tempered(
    engine: Engine, windows: Sequence[Window], temperatures: Sequence[float]
) -> list[Scores]:
    """Adds `top`, and `tempered_nll` and `entropy` with a column for each temperature."""
    rows = engine.reduce_logits(windows, partial(_reduce, temperatures)).cpu().numpy()
    nll, entropy = np.hsplit(rows[:, 2:], 2)
    return by_window(windows, logprob=rows[:, 0], top=rows[:, 1], tempered_nll=nll, entropy=entropy)


def _reduce(temperatures: Sequence[float], tiles: Tiles, targets: Tensor, gather: Gather) -> Tensor:
    """With s a logit less the peak, it keeps the sums of exp(s/T) and of s × exp(s/T)."""
    plain = RunningSoftmax(targets, finds_top=True)
    cooling = 1 / sent_to(targets.device, temperatures)[:, None]
    totals = torch.zeros(len(temperatures), len(targets), device=targets.device)
    moments = torch.zeros_like(totals)

    def below_new_peak(old_peak: Tensor) -> tuple[Tensor, Tensor]:
        fall = (old_peak - plain.peak).clamp(min=_LOWEST_LOGIT)
        shrinkage = (fall * cooling).exp()
        return totals * shrinkage, (moments + fall * totals) * shrinkage

    for first, logits in tiles:
        below = logits.clone()
        peak = plain.peak
        plain.add(first, logits)
        below.sub_(plain.peak[:, None]).clamp_(min=_LOWEST_LOGIT)
        totals, moments = below_new_peak(peak)
        for row, factor in enumerate(cooling):
            weights = torch.mul(below, factor, out=logits).clamp_(min=_LOWEST_EXPONENT).exp_()
            totals[row] += weights.sum(1)
            moments[row] += weights.mul_(below).sum(1)
    peak = plain.peak
    plain.merge(gather)
    totals, moments = gather(torch.stack(below_new_peak(peak))).sum(0)
    nll = totals.log() - cooling * (plain.chosen - plain.peak)
    entropy = totals.log() - cooling * moments / totals
    return torch.vstack([plain.logprobs(), plain.top.float(), nll, entropy]).T
