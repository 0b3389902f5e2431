"""Makes torch faster on a CPU."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.engines import torch_private

Product = Callable[[Tensor, Tensor | None], Tensor]

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_USUAL_ROWS = 1024


def set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large tensor goes back to the kernel, and every page of the next faults.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)


def can_pack(weight: Tensor) -> bool:
    is_packable = weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16)
    return is_packable and torch_private.has_onednn_linear(weight.dtype)


def prefers_mkl() -> bool:
    """Without AVX-512, torch's usual products are faster than oneDNN's."""
    return bool(torch.backends.cpu.get_cpu_capability() == "AVX2")


def packed(weight: Tensor) -> Product:
    """Returns a linear function with a copy of the weight that is laid out for oneDNN."""
    return torch_private.onednn_linear(weight, _USUAL_ROWS)


def _by_column(weight: Tensor) -> Product:
    columns = weight.T.contiguous().T
    return lambda rows, bias: nn.functional.linear(rows, columns, bias)


class _PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._multiply = _by_column(weight) if prefers_mkl() else packed(weight)
        self._bias = bias

    def forward(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self._bias)


def pack_layers(model: Any) -> None:
    """Replaces all layers but the head with faster ones. The caller checks the result."""
    linear_layers = nn.Linear, torch_private.transposed_linear()
    head = model.get_output_embeddings()
    # Only names are held, so that each old layer is freed as it is replaced.
    names = [name for name, layer in model.named_modules() if layer is not head]
    for name in names:
        layer = model.get_submodule(name)
        faster = fused(layer)
        if type(layer) in linear_layers and can_pack(layer.weight):
            weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
            faster = _PackedLinear(weight, layer.bias)
        if faster:
            model.set_submodule(name, faster)


def fused(layer: nn.Module) -> nn.Module | None:
    """Returns one kernel for an activation that Transformers computes in several steps."""
    return nn.GELU("tanh") if type(layer) in torch_private.gelus_in_steps() else None
