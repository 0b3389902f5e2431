"""Calls a live module's forward pass: for all its logits, or for its head's input."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from inspect import Parameter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ray_eval.core.errors import BrokenModel, is_out_of_memory, summarize
from ray_eval.core.patching import replaced
from ray_eval.engines import cpu
from ray_eval.engines.head import Head
from ray_eval.engines.isolation import usual_defaults
from ray_eval.engines.live.wrappers import parameters_of
from ray_eval.engines.torch.model import find_last_mlp, head_of, only_at
from ray_eval.engines.torch.module import logits_in

T = TypeVar("T")

_LIMIT_NAMES = ("block_size", "sequence_len")  # in the configs of nanoGPT and nanochat
# What a forward pass may ask for by name. Rows are padded at their ends, so nothing is masked.
_INPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "input_ids": lambda ids: ids,
    "attention_mask": torch.ones_like,
    "position_ids": lambda ids: torch.arange(ids.shape[1], device=ids.device).expand_as(ids),
    "labels": torch.clone,
    "targets": torch.clone,
}


def is_of_transformers(module: Any) -> bool:
    config = getattr(module, "config", None)
    return hasattr(config, "get_text_config") and hasattr(module, "get_output_embeddings")


def needs_whole_windows(module: nn.Module) -> bool:
    """PEFT's activated LoRA acts from certain tokens in a row, which a trial's sample lacks."""
    configs = (getattr(part, "peft_config", None) for part in module.modules())
    adapters = (one for named in configs if isinstance(named, dict) for one in named.values())
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)


def config_of(module: Any) -> dict[str, Any]:
    """Returns the module's config as config.json would have it."""
    if is_of_transformers(module):
        return dict(module.config.get_text_config().to_dict())
    attributes = getattr(getattr(module, "config", None), "__dict__", {})
    config = {name: value for name, value in attributes.items() if type(value) is int}
    for name in _LIMIT_NAMES:
        if name in config:
            return config | {"n_positions": config[name]}
    return config


def _keywords_for(parameters: Mapping[str, Parameter]) -> list[str]:
    """Returns the inputs to give by name. Unless `input_ids` is one, the ids go first, unnamed."""
    every = list(parameters.values())
    if [one.kind for one in every] == [Parameter.VAR_KEYWORD]:
        return ["input_ids", "attention_mask"]
    if every and every[0].name == "input_ids" and every[0].kind != Parameter.KEYWORD_ONLY:
        every = every[1:]
    return [one.name for one in every if one.name in _INPUTS and one.default is Parameter.empty]


class Forward:
    """Always runs the whole pass, since FSDP gathers and frees weights in hooks around it."""

    def __init__(self, module: Any, sample: Tensor) -> None:
        self._module = module
        self._is_of_transformers = is_of_transformers(module)
        self._keywords: list[str] = []
        self._head: Head | None = None
        self._activations: list[tuple[nn.Module, nn.Module]] = []
        self.last_mlp: nn.Module | None = None
        if self._is_of_transformers:
            self._find_fast_paths()
            return
        parameters = parameters_of(module)
        self._keywords = _keywords_for(parameters)
        # Without targets, nanoGPT and its like give only the last position's logits.
        if "targets" in parameters and self._call(sample).shape[1] < sample.shape[1]:
            self._keywords.append("targets")

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def logits(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        logits = self._call(ids, **inputs)
        if self._is_of_transformers:  # prompt tuning puts positions of its own in front
            logits = logits[:, -ids.shape[1] :]
        if logits.shape[:-1] != ids.shape:
            raise BrokenModel(
                f"Ids of {tuple(ids.shape)} gave the shape {tuple(logits.shape)}. The model must "
                "return logits of (batch, length, vocabulary). Wrap it in a module that does."
            )
        return logits

    def at_head(
        self,
        ids: Tensor,
        places: Tensor,
        work: Callable[[Head, Tensor], tuple[T, Tensor]],
        **inputs: Tensor,
    ) -> tuple[T | None, Tensor]:
        """Calls `work` with the head and the states at `places`, while the weights are gathered.

        `work` returns a result and some states. The model's own head gets only those states, and
        their logits are returned with the result. The result is None unless the head ran once.
        """
        head = self._head
        assert head
        results = []

        def before_head(layer: Any, arguments: tuple[Tensor]) -> Tensor:
            states = arguments[0][:, -ids.shape[1] :].flatten(0, 1)
            states = states[places.to(states.device)]
            dtype = layer.weight.dtype
            if layer.weight.is_cuda and torch.is_autocast_enabled("cuda"):
                dtype = torch.get_autocast_dtype("cuda")
            gathered = replace(head, weight=layer.weight.to(dtype), bias=layer.bias)
            with usual_defaults():
                result, passed_on = work(gathered, states.to(layer.weight.device, dtype))
            results.append(result)
            return passed_on.to(arguments[0]).expand(len(ids), -1, -1)

        with ExitStack() as changes:
            head_layer = self._module.get_output_embeddings()
            changes.enter_context(head_layer.register_forward_pre_hook(before_head))
            changes.enter_context(only_at(self.last_mlp, ids.shape, places))
            for slow, fast in self._activations:
                changes.enter_context(replaced(slow, "forward", fast.forward))
            own_logits = self._call(ids, **inputs)[0]
        result = results[0] if len(results) == 1 else None
        return result, own_logits

    def _find_fast_paths(self) -> None:
        # FSDP gives a layer a class of its own, with the same forward pass.
        if type(self._module.get_output_embeddings()).forward is not nn.Linear.forward:
            return
        self._head = head_of(self._module)
        if not needs_whole_windows(self._module):
            self.last_mlp = find_last_mlp(self._module)
        for layer in self._module.modules():
            faster = cpu.fused(layer)
            if faster:
                self._activations.append((layer, faster))

    def _call(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        try:
            if self._is_of_transformers:
                output = self._module(input_ids=ids, use_cache=False, **inputs)
            else:
                arguments = [] if "input_ids" in self._keywords else [ids]
                keywords = {name: _INPUTS[name](ids) for name in self._keywords}
                output = self._module(*arguments, **keywords)
        except (LookupError, AssertionError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error) or isinstance(error, torch.distributed.DistError):
                raise
            raise BrokenModel(
                f"The model's forward pass failed on ids of {tuple(ids.shape)} ({summarize(error)})"
                ". It must take ids of (batch, length). If it takes fewer, set the protocol's "
                "context."
            ) from error
        logits = logits_in(output)
        is_loss = isinstance(logits, Tensor) and logits.ndim == 0
        if is_loss and isinstance(output, tuple) and len(output) > 1:  # as it is given labels
            logits = output[1]
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise BrokenModel(
                "The model must return logits of (batch, length, vocabulary): alone, first in a "
                "tuple, or as `.logits`. Wrap it in a module that does."
            )
        return logits
