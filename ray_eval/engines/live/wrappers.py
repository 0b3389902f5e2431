"""Reaches a model through FSDP's wrappers, and finds out which inputs it takes."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ray_eval.core.patching import replaced
from ray_eval.engines import torch_private
from ray_eval.engines.parameters import count_in_module


def callable_part(root: nn.Module, part: nn.Module) -> nn.Module:
    """Returns a module that runs one part of `root`, even if `root` has sharded its weights."""
    is_sharded = isinstance(root, FullyShardedDataParallel | FSDPModule)
    return _ThroughRoot(root, part) if is_sharded else part


def count_whole(module: nn.Module) -> int | None:
    """Counts the whole model's parameters. FSDP's first version shows only a rank's share."""
    if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
        return None
    return count_in_module(module.part if isinstance(module, _ThroughRoot) else module)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Returns those of the forward pass that the wrappers hand their arguments to."""
    inner = torch_private.uncompiled(module)
    if isinstance(module, FullyShardedDataParallel):
        inner = module.module
    elif isinstance(module, _ThroughRoot):
        inner = module.part
    return inspect.signature(module.forward).parameters if inner is None else parameters_of(inner)


class _ThroughRoot(nn.Module):
    """Runs the part in place of the root's forward pass, around which FSDP gathers weights."""

    part: nn.Module

    def __init__(self, root: nn.Module, part: nn.Module) -> None:
        super().__init__()
        vars(self)["part"] = part  # its layers are the root's already
        self.root = root

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        root = self.root
        owner = root.module if isinstance(root, FullyShardedDataParallel) else root
        with replaced(owner, "forward", self.part.__call__):
            return root(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """Passes for the part, whose config and head the engine looks for."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.part, name)
