"""Counts the parameters of a module or of a GGUF file. A count that may be wrong is None."""

import math
from pathlib import Path

from torch import nn

from ray_eval.engines.gguf_header import (
    LONG_ROPE_FACTORS,
    ROPE_FACTORS,
    Header,
    parts_of,
    read_header,
)

_ROUTER_BIAS = ".exp_probs_b.bias"  # Transformers keeps it in a buffer


def count_in_module(module: nn.Module) -> int | None:
    """Returns None if the shapes of its parameters are not those of its weights."""
    weights = list(module.parameters())
    is_packed = any(_is_packed(weight) for weight in weights)
    is_elsewhere = any(weight.numel() == 0 for weight in weights)  # as under DeepSpeed's ZeRO-3
    if is_packed or is_elsewhere or any(_is_quantized(layer) for layer in module.modules()):
        return None
    return sum(weight.numel() for weight in weights)


def count_in_gguf(path: str) -> int | None:
    try:
        headers = [_header(Path(path).with_name(name)) for name in parts_of(Path(path).name)]
    except (OSError, ValueError):
        return None
    # The last layers may only draft further tokens, and Transformers loads none of those.
    layers = headers[0].of_model("block_count") or 0
    drafts = headers[0].of_model("nextn_predict_layers") or 0
    left_out = (ROPE_FACTORS, *LONG_ROPE_FACTORS)
    left_out += tuple(f"blk.{layer}." for layer in range(layers - drafts, layers))
    return sum(
        math.prod(tensor.shape)
        for header in headers
        for name, tensor in header.tensors.items()
        if not name.startswith(left_out) and not name.endswith(_ROUTER_BIAS)
    )


def _header(path: Path) -> Header:
    with path.open("rb") as file:
        return read_header(file)


def _is_packed(weight: nn.Parameter) -> bool:
    """An integer may hold several weights, and floats of one byte come with scales."""
    is_float = weight.is_floating_point() or weight.is_complex()
    return not is_float or weight.element_size() == 1


def _is_quantized(layer: nn.Module) -> bool:
    """Transformers' quantizers and torch's own may keep weights outside of the parameters."""
    is_of_torch = type(layer).__module__.startswith("torch.ao.nn.quantized")
    return is_of_torch or bool(getattr(layer, "is_quantized", False))
