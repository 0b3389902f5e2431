"""Holds the private names of torch, and of Transformers' models. Any of them may be gone."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.core.patching import find, replaced_if_found

_onednn: Any = torch.ops.mkldnn

_CALLED_BY_PICKLES = (
    "torch:UntypedStorage",
    "torch._utils:_rebuild_tensor_v2",
    "torch._utils:_rebuild_tensor_v3",
    "torch._utils:_rebuild_parameter",
    "torch.serialization:_get_layout",
    "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem:_StorageInfo",
)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the module's own dict of buffers, and not a copy."""
    buffers: dict[str, Tensor | None] = getattr(module, _where_buffers_are_kept())
    return buffers


@functools.cache
def _where_buffers_are_kept() -> str:
    module = nn.Module()
    module.register_buffer("probe", None)
    return next(name for name, held in vars(module).items() if held == {"probe": None})


def uncompiled(module: nn.Module) -> nn.Module | None:
    """Returns what `torch.compile` wrapped, unless FSDP has been put on the wrapper."""
    is_wrapper = type(module) is find("torch._dynamo:OptimizedModule")
    return next(module.children()) if is_wrapper else None


def reshard(wrapper: Any) -> None:
    """Frees the weights that a `FullyShardedDataParallel` has kept gathered, as a backward does."""
    free = find("torch.distributed.fsdp._runtime_utils:_reshard")
    with suppress(AttributeError):  # it has no weights of its own, or has not run yet
        handle = wrapper._handle
        if free and handle.uses_sharded_strategy and not handle.needs_unshard():
            free(wrapper, handle, True)


def attention_implementation(config: Any) -> str:
    """Where it cannot be told, it is taken for the one that allows the fewest short cuts."""
    return str(getattr(config, "_attn_implementation", "flash_attention_2"))


def gelus_in_steps() -> list[type]:
    """Returns Transformers' layers that compute GELU's tanh approximation in several steps."""
    names = "NewGELUActivation", "FastGELUActivation"
    return [find(f"transformers.activations:{name}") for name in names]


def transposed_linear() -> type | None:
    """Returns GPT-2's kind of linear layer, whose weight has a column for each output."""
    layer: type | None = find("transformers.pytorch_utils:Conv1D")
    return layer


def without_gguf_progress_bar() -> AbstractContextManager[None]:
    name = "transformers.modeling_gguf_pytorch_utils:tqdm"
    return replaced_if_found(name, lambda tensors, **_: tensors)


def pickled_names() -> dict[tuple[str, str], Any]:
    """Returns what pickled tensors and distributed checkpoints call, by module and name."""
    callables = filter(None, map(find, _CALLED_BY_PICKLES))
    return {(called.__module__, called.__name__): called for called in callables}


@functools.cache
def has_onednn_linear(dtype: torch.dtype) -> bool:
    """Tries it, since a later torch may keep the names and change their arguments."""
    ones = torch.ones(2, 2, dtype=dtype, device="cpu")
    try:
        if dtype == torch.bfloat16 and not _onednn._is_mkldnn_bf16_supported():
            return False
        return bool((onednn_linear(ones, len(ones))(ones, None) == 2).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def onednn_linear(weight: Tensor, usual_rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Returns a function of rows and a bias."""
    blocks = _onednn._reorder_linear_weight(weight.contiguous(), usual_rows)
    return lambda rows, bias: _onednn._linear_pointwise(rows, blocks, bias, "none", [], "")
