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


def pickled_names() -> dict[tuple[str, str], Any]:
    """What the pickles of tensors and of a distributed checkpoint call, by module and name."""
    from torch.distributed.checkpoint import filesystem, metadata

    tensors = torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3, torch.UntypedStorage
    records = metadata._MEM_FORMAT_ENCODING, filesystem._StorageInfo
    every: Any = (
        *tensors,
        torch._utils._rebuild_parameter,
        torch.serialization._get_layout,
        *records,
    )
    return {(one.__module__, one.__name__): one for one in every}


def onednn_has_bfloat16() -> bool:
    return bool(_onednn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, usual_rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Takes rows and a bias."""
    blocks = _onednn._reorder_linear_weight(weight.contiguous(), usual_rows)
    return lambda rows, bias: _onednn._linear_pointwise(rows, blocks, bias, "none", [], "")
