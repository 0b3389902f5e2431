"""Holds every use of the private names of torch and Transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_onednn: Any = torch.ops.mkldnn


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the module's own dict of buffers, and not a copy."""
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module | None:
    """Returns what `torch.compile` wrapped, unless FSDP has been put on the wrapper."""
    from torch._dynamo import OptimizedModule

    return module._orig_mod if type(module) is OptimizedModule else None


def attention_implementation(config: Any) -> str:
    return str(config._attn_implementation)


def pickled_names() -> dict[tuple[str, str], Any]:
    """Returns what pickled tensors and distributed checkpoints call, by module and name."""
    from torch.distributed.checkpoint import filesystem, metadata

    callables: list[Any] = [
        torch.UntypedStorage,
        torch._utils._rebuild_tensor_v2,
        torch._utils._rebuild_tensor_v3,
        torch._utils._rebuild_parameter,
        torch.serialization._get_layout,
        metadata._MEM_FORMAT_ENCODING,
        filesystem._StorageInfo,
    ]
    return {(called.__module__, called.__name__): called for called in callables}


def onednn_has_bfloat16() -> bool:
    return bool(_onednn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, usual_rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Returns a function of rows and a bias."""
    blocks = _onednn._reorder_linear_weight(weight.contiguous(), usual_rows)
    return lambda rows, bias: _onednn._linear_pointwise(rows, blocks, bias, "none", [], "")
