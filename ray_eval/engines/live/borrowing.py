"""Takes a module out of training for the length of a block, and gives it back as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ray_eval.engines import torch_private
from ray_eval.engines.batches import without_cudnn_attention
from ray_eval.engines.isolation import exact_products, keeping_random_state

_SMALL_BUFFER = 2**18  # entries. A larger one is a mask or a weight, which no forward pass changes


@contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """Yields it without the wrappers that only training needs. The caller's autocast stays on."""
    module = _unwrapped(model)
    gpus = {weight.device.index for weight in module.parameters() if weight.is_cuda}
    with ExitStack() as undo:
        undo.enter_context(keeping_random_state(gpus))
        undo.enter_context(exact_products())
        undo.enter_context(without_cudnn_attention())
        if len(gpus) == 1:  # NCCL sends objects through the current device
            undo.enter_context(torch.cuda.device(min(gpus)))
        # A tensor that a module keeps from inference mode could not be trained with.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        # New shapes would recompile it, and make the graphs that train it dynamic.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast's copies of weights may be older than the optimizer's last step.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for part in module.modules():
            _borrow(part, undo)
        yield module


def _unwrapped(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
            continue
        inner = torch_private.uncompiled(model)
        if inner is None:
            return model
        model = inner


def _borrow(part: nn.Module, undo: ExitStack) -> None:
    """Protects a layer from its forward pass, which may count tokens or grow a table."""
    buffers = torch_private.own_buffers(part)
    undo.callback(_restore, buffers, dict(buffers))
    for name, buffer in buffers.items():
        if buffer is not None and buffer.numel() <= _SMALL_BUFFER:
            buffers[name] = buffer.clone()
    if isinstance(part, FullyShardedDataParallel):  # it sets itself up on its first call
        undo.callback(torch_private.reshard, part)
    else:
        undo.callback(_restore, vars(part), dict(vars(part)))
    # `eval()` is not called, since some adapters then merge themselves into the weights.
    undo.callback(setattr, part, "training", part.training)
    part.training = False
    if isinstance(part, FSDPModule):
        undo.callback(_reshard, part, list(part.parameters()))


def _restore(held: dict[str, Any], before: dict[str, Any]) -> None:
    for name in held.keys() - before.keys():
        del held[name]
    held.update(before)


def _reshard(part: Any, before: list[nn.Parameter]) -> None:
    """Shards weights that were left gathered. They would miss the optimizer's next step."""
    if any(now is not then for now, then in zip(part.parameters(), before, strict=True)):
        part.reshard()
