"""Every private name of torch that this package uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_onednn: Any = torch.ops.mkldnn


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The very dict that holds them."""
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` wrapped, if this is that wrapper and FSDP has not been put on it."""
    from torch._dynamo import OptimizedModule

    return module._orig_mod if type(module) is OptimizedModule else None


def onednn_has_bfloat16() -> bool:
    return bool(_onednn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, usual_rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Takes rows and a bias."""
    blocks = _onednn._reorder_linear_weight(weight.contiguous(), usual_rows)
    return lambda rows, bias: _onednn._linear_pointwise(rows, blocks, bias, "none", [], "")
