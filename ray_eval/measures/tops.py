"""Has an engine give, beside each target's log-prob, the token that its model puts first."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ray_eval.engines.base import Engine, Scores, Window, by_window

if TYPE_CHECKING:
    from torch import Tensor

    from ray_eval.engines.head import Gather, Tiles

TOPS = ("logprob", "top", "top_logprob")


def score_with_tops(engine: Engine, windows: Sequence[Window]) -> list[Scores]:
    """Returns `TOPS`, from the engine's method of this name, or else from its logits."""
    if hasattr(engine, "score_with_tops"):
        return list(engine.score_with_tops(windows))
    logprob, top, top_logprob = engine.reduce_logits(windows, _with_tops).cpu().numpy().T
    return by_window(windows, logprob=logprob, top=top.astype(np.int64), top_logprob=top_logprob)


def _with_tops(tiles: "Tiles", targets: "Tensor", gather: "Gather") -> "Tensor":
    import torch

    from ray_eval.engines.head import RunningSoftmax

    softmax = RunningSoftmax(targets, finds_top=True)
    for first, logits in tiles:
        softmax.add(first, logits)
    softmax.merge(gather)
    return torch.stack([softmax.logprobs(), softmax.top.float(), -softmax.total.log()], 1)
