"""Takes a Transformers model apart, so that its head runs only at the scored positions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.engines.head import Head


def logits(model: Any, ids: Tensor, **inputs: Tensor) -> Tensor:
    """Runs the ordinary forward pass."""
    found: Tensor = model(input_ids=ids, use_cache=False, **inputs).logits
    return found


def final_states(
    model: Any, ids: Tensor, places: Tensor, last_mlp: nn.Module | None, **inputs: Tensor
) -> Tensor:
    """Returns what the forward pass hands to the head, at places in the flattened batch.

    The head is not run, and `last_mlp` is run only at those places.
    """

    def stop(states: Tensor) -> Tensor:
        raise _ReachedHead(states)

    try:
        with _before_head(model, stop), only_at(last_mlp, ids.shape, places):
            logits(model, ids, **inputs)
    except _ReachedHead as reached:
        states: Tensor = reached.args[0]
        # A model that is spread over GPUs may have its head on another.
        device = model.get_output_embeddings().weight.device
        return states.flatten(0, 1)[places.to(states.device)].to(device)
    raise LookupError("the forward pass does not call the output embeddings")


def head_of(model: Any) -> Head:
    """Returns the head as the config describes it."""
    layer = model.get_output_embeddings()
    config = model.config.get_text_config()
    multiplier = _setting(config, "logit_scale", "lm_head_multiplier") or 1
    divisor = _setting(config, "logits_scaling") or 1
    soft_cap = _setting(config, "final_logit_softcapping", "logits_soft_cap")
    return Head(layer.weight, layer.bias, multiplier / divisor, soft_cap)


def separate_head(model: Any, sample: Tensor) -> Head | None:
    """Returns the head, if applying it apart gives what the ordinary forward pass gives."""
    if type(model.get_output_embeddings()) is not nn.Linear:
        return None
    head = head_of(model)

    def own_logits(gain: float) -> Tensor:
        with _before_head(model, lambda states: states * gain):
            return logits(model, sample).flatten(0, 1)

    try:
        hidden = final_states(model, sample, torch.arange(sample.numel()).to(sample), None)
    except LookupError:
        return None
    return head if head.matches(hidden, own_logits) else None


def widen_head(model: Any) -> None:
    """Makes a head that cannot be applied apart accumulate in float32 too."""
    layer: Any = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return
    head = Head(layer.weight, layer.bias)

    def forward(states: Tensor) -> Tensor:
        rows = states.flatten(0, -2).to(layer.weight.device)
        return head.logits(rows).view(*states.shape[:-1], -1)

    layer.forward = forward  # type: ignore[method-assign,assignment]


def find_last_mlp(model: Any) -> nn.Module | None:
    """Finds the last layer's MLP, which only the scored positions need."""
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    modules: dict[str, nn.Module] = dict(model.get_decoder().named_modules())
    for name, module in modules.items():
        if name.endswith(f".{layers - 1}.mlp"):
            return module
    return None


@contextlib.contextmanager
def only_at(layer: nn.Module | None, batch: torch.Size, places: Tensor) -> Iterator[None]:
    """Inside the block the layer runs only at these places, and gives zeros at the others."""

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (states,) = inputs
        return states.flatten(0, 1)[None, places.to(states.device)]

    def scatter(_: nn.Module, __: object, output: Tensor) -> Tensor:
        whole = output.new_zeros(batch.numel(), output.shape[-1])
        return whole.index_copy_(0, places.to(whole.device), output[0]).view(*batch, -1)

    if layer is None or len(places) == batch.numel():
        yield
        return
    with layer.register_forward_pre_hook(gather), layer.register_forward_hook(scatter):
        yield


class _ReachedHead(Exception):
    pass


@contextlib.contextmanager
def _before_head(model: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer = model.get_output_embeddings()
    with layer.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
        yield


def _setting(config: Any, *names: str) -> float | None:
    """Returns the first of these settings that the config has."""
    for name in names:
        value: float | None = getattr(config, name, None)
        if value:
            return value
    return None
