"""Calls a live module's forward pass: for all its logits, or for its head's input."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ray_eval.core.errors import BrokenModel, is_out_of_memory, summarize
from ray_eval.core.patching import replaced
from ray_eval.engines import cpu
from ray_eval.engines.head import Head
from ray_eval.engines.isolation import usual_defaults
from ray_eval.engines.torch.module import logits_in

T = TypeVar("T")

_PLAIN_LIMITS = ("block_size", "sequence_len")


def is_of_transformers(module: Any) -> bool:
    config = getattr(module, "config", None)
    return hasattr(config, "get_text_config") and hasattr(module, "get_output_embeddings")


def config_of(module: Any) -> dict[str, Any]:
    """As config.json would have it."""
    if is_of_transformers(module):
        return dict(module.config.get_text_config().to_dict())
    held = getattr(getattr(module, "config", None), "__dict__", {})
    config = {name: value for name, value in held.items() if type(value) is int}
    limits = [config[name] for name in _PLAIN_LIMITS if name in config]
    return config | {"n_positions": limits[0]} if limits else config


class Forward:
    """Always the whole pass, since FSDP gathers and frees weights in hooks round it."""

    def __init__(self, module: Any, sample: Tensor) -> None:
        self._module, self._is_known = module, is_of_transformers(module)
        self._gives_targets = False
        self._head: tuple[nn.Linear, Head] | None = None
        self._activations: list[tuple[nn.Module, nn.Module]] = []
        self.last_mlp: nn.Module | None = None
        if self._is_known:
            from ray_eval.engines.torch.model import find_last_mlp, head_of

            # FSDP gives a layer a class of its own, with the same forward pass.
            if type(layer := module.get_output_embeddings()).forward is nn.Linear.forward:
                self._head, self.last_mlp = (layer, head_of(module)), find_last_mlp(module)
                self._activations = [(p, fast) for p in module.modules() if (fast := cpu.fused(p))]
        elif "targets" in inspect.signature(module.forward).parameters:
            # Without them, nanoGPT and its kin give only the last position's logits.
            self._gives_targets = self._call(sample).shape[1] < sample.shape[1]

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def logits(self, ids: Tensor) -> Tensor:
        logits = self._call(ids)
        if self._is_known:  # prompt tuning puts positions of its own in front
            logits = logits[:, -ids.shape[1] :]
        if logits.shape[:-1] != ids.shape:
            raise BrokenModel(
                f"Ids of {tuple(ids.shape)} gave the shape {tuple(logits.shape)}. The model must "
                "return logits of (batch, length, vocabulary). Wrap it in a module that does."
            )
        return logits

    def at_head(
        self, ids: Tensor, places: Tensor, work: Callable[[Head, Tensor], tuple[T, Tensor]]
    ) -> tuple[T | None, Tensor]:
        """`work` gets the head and the states at `places`, and gives a result and some states.

        The model's own head sees only those, and their logits come back with the result.
        """
        from ray_eval.engines.torch.model import only_at

        assert self._head
        (layer, head), results = self._head, []

        def before_head(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            states = inputs[0][:, -ids.shape[1] :].flatten(0, 1)
            states, weight = states[places.to(states.device)], layer.weight
            dtype = weight.dtype
            if weight.is_cuda and torch.is_autocast_enabled("cuda"):
                dtype = torch.get_autocast_dtype("cuda")
            gathered = replace(head, weight=weight.to(dtype), bias=layer.bias)
            with usual_defaults():
                result, passed = work(gathered, states.to(weight.device, dtype))
            results.append(result)
            return passed.to(inputs[0]).expand(len(ids), -1, -1)

        with ExitStack() as changes:
            changes.enter_context(layer.register_forward_pre_hook(before_head))
            changes.enter_context(only_at(self.last_mlp, ids.shape, places))
            for slow, fast in self._activations:
                changes.enter_context(replaced(slow, "forward", fast.forward))
            own_logits = self._call(ids)[0]
        return results[0] if len(results) == 1 else None, own_logits

    def _call(self, ids: Tensor) -> Tensor:
        try:
            if self._is_known:
                output = self._module(input_ids=ids, use_cache=False)
            else:
                output = self._module(
                    ids, **{"targets": ids.clone()} if self._gives_targets else {}
                )
        except (IndexError, AssertionError, RuntimeError, TypeError, NotImplementedError) as error:
            if is_out_of_memory(error) or isinstance(error, torch.distributed.DistError):
                raise
            raise BrokenModel(
                f"The model's forward pass failed on ids of {tuple(ids.shape)} ({summarize(error)})"
                ". It must take ids of (batch, length). If it takes fewer, set the protocol's "
                "context."
            ) from error
        logits = logits_in(output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise BrokenModel(
                "The model must return logits of (batch, length, vocabulary): alone, first in a "
                "tuple, or as `.logits`. Wrap it in a module that does."
            )
        return logits
