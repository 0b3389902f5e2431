"""Every private name of torch that this package uses: the oneDNN operators behind its compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_onednn: Any = torch.ops.mkldnn


def onednn_has_bfloat16() -> bool:
    return bool(_onednn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, usual_rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Takes rows and a bias."""
    blocks = _onednn._reorder_linear_weight(weight.contiguous(), usual_rows)
    return lambda rows, bias: _onednn._linear_pointwise(rows, blocks, bias, "none", [], "")
