"""A Transformers model taken apart: its body, and its head for the scored positions alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.engines.head import Head
from ray_eval.engines.torch.loading import setting


def logits(model: Any, ids: Tensor, **more: Tensor) -> Tensor:
    """The ordinary forward pass."""
    found: Tensor = model(input_ids=ids, use_cache=False, **more).logits
    return found


def final_states(
    model: Any, ids: Tensor, places: Tensor, last_mlp: nn.Module | None, **more: Tensor
) -> Tensor:
    """What the model's own forward pass hands to its head, at places counted through the batch.

    The head is not run, and `last_mlp` is run at those places only.
    """

    def stop(states: Tensor) -> Tensor:
        raise _ReachedHead(states)

    try:
        with _before_head(model, stop), only_at(last_mlp, ids.shape, places):
            logits(model, ids, **more)
    except _ReachedHead as reached:
        states: Tensor = reached.args[0]
        # A model that is spread over GPUs may have its head on another.
        device = model.get_output_embeddings().weight.device
        return states.flatten(0, 1)[places.to(states.device)].to(device)
    raise LookupError("the forward pass does not call the output embeddings")


def head_of(model: Any) -> Head:
    """As its config describes it."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    times = setting(config, "logit_scale", "lm_head_multiplier") or 1
    scale = times / (setting(config, "logits_scaling") or 1)
    soft_cap = setting(config, "final_logit_softcapping", "logits_soft_cap")
    return Head(layer.weight, layer.bias, scale, soft_cap)


def separate_head(model: Any, sample: Tensor) -> Head | None:
    """The head, if applying it apart gives what the ordinary forward pass gives."""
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
    """Has a head that cannot be applied apart accumulate in float32 too."""
    if type(layer := model.get_output_embeddings()) is nn.Linear:
        head = Head(layer.weight, layer.bias)

        def forward(states: Tensor) -> Tensor:
            tiles = head.tiles(states.flatten(0, -2).to(layer.weight.device))
            return torch.cat([tile for _, tile in tiles], 1).view(*states.shape[:-1], -1)

        layer.forward = forward  # type: ignore[method-assign,assignment]


def find_last_mlp(model: Any) -> nn.Module | None:
    """No later position depends on it, so positions that are not scored can do without."""
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    modules = model.get_decoder().named_modules()
    return next((m for name, m in modules if name.endswith(f".{layers - 1}.mlp")), None)


class _ReachedHead(Exception):
    pass


@contextlib.contextmanager
def _before_head(model: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer = model.get_output_embeddings()
    with layer.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
        yield


@contextlib.contextmanager
def only_at(layer: nn.Module | None, batch: torch.Size, places: Tensor) -> Iterator[None]:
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
