"""Takes hidden states and the head from a model that vLLM has loaded. It runs on each rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ray_eval.engines.base import T
from ray_eval.engines.head import Head, sent_to
from ray_eval.engines.vllm import private
from ray_eval.engines.vllm.rows import Wanted, rows_before_targets

# These come from a quantized head, one of another width, or a pipeline's stage that has none.
_NO_PLAIN_HEAD = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)

PerChunk = Callable[[Head, Tensor, Tensor], Tensor]
"""Makes a row for each target from the head, the states before the targets, and the targets."""


class Tap:
    """Takes the final hidden states as vLLM makes them, and holds the head that goes with them.

    Rows are told apart by their own token ids and positions, so nothing rests on vLLM's order.
    Only `finish` fetches values from the device.
    """

    def __init__(self, model: Any, head: Head) -> None:
        self._model = model
        self._head = head
        self._hook: Any = None
        self._reset()

    def listen(self) -> None:
        self._reset()
        self._hook = self._model.register_forward_hook(self._note_step, with_kwargs=True)

    @torch.inference_mode()
    def take(self, wanted: Wanted, per_chunk: PerChunk) -> None:
        """Reduces what was fed since the last call. Shared rows that are not found give NaN."""
        if not self._steps:
            self._has_missed_chunk = True
            return
        ids, positions, hidden = (torch.cat(parts) for parts in zip(*self._steps, strict=True))
        self._steps.clear()
        rows, is_found = rows_before_targets(ids.long(), positions.long(), wanted)
        states = hidden[rows].masked_fill_(~is_found[:, None], torch.nan)
        self._rows.append(per_chunk(self._head, states, sent_to(hidden.device, wanted.targets)))
        self._are_found.append(is_found.all() | wanted.is_shared)

    @torch.inference_mode()
    def finish(self, work: Callable[[Head, Tensor], T]) -> list[T]:
        """Returns a list with what `work` makes of all the rows. It is empty if any is missing."""
        try:
            if self._has_missed_chunk:
                return []
            if not self._head.gather(torch.stack(self._are_found).float()).all():
                return []
            rows = torch.cat(self._rows)
        finally:
            self._reset()
        return [work(self._head, rows)]

    def _note_step(self, _: Any, __: Any, inputs: dict[str, Any], hidden: Any) -> None:
        positions = inputs.get("positions")
        if isinstance(positions, Tensor) and positions.dim() == 2:
            positions = positions[0]  # time, height and width are equal for text
        step: list[Any] = [inputs.get("input_ids"), positions, hidden]
        if all(isinstance(part, Tensor) and len(part) == len(hidden) for part in step):
            self._steps.append([part.clone() for part in step])

    def _reset(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self._steps: list[list[Tensor]] = []
        self._rows: list[Tensor] = []
        self._are_found: list[Tensor] = []
        self._has_missed_chunk = False


@torch.inference_mode()
def widen_logits(model: Any, config: Any) -> None:
    """Makes vLLM's own head accumulate in float32, where it can."""
    for processor in private.logits_processors(model):
        before = processor.head_dtype
        processor.head_dtype = torch.float32
        try:
            model.compute_logits(_sample_of_states(model, config))
        except _NO_PLAIN_HEAD:
            processor.head_dtype = before


@torch.inference_mode()
def separate_head(model: Any, config: Any) -> Head | None:
    """Returns this rank's part of the head, if applying it apart gives the model's own logits."""
    hidden = _sample_of_states(model, config)
    try:
        processor, layer, bias = private.head_of(model, hidden)
        first, gather = private.rank_of(layer)
        size = max(processor.org_vocab_size - first, 0)  # the rest is padding
        head = Head(
            weight=layer.weight[:size],
            bias=None if bias is None else bias[:size],
            scale=processor.scale,
            soft_cap=processor.soft_cap,
            first=first,
            whole=processor.org_vocab_size,
            gather=gather,
        )
        is_correct = head.matches(hidden, lambda gain: model.compute_logits(hidden * gain))
    except _NO_PLAIN_HEAD:
        return None
    return head if is_correct else None


def _sample_of_states(model: Any, config: Any) -> Tensor:
    hidden = torch.randn(8, config.get_hidden_size(), generator=torch.Generator().manual_seed(0))
    device = next(weight.device for weight in model.parameters() if not weight.is_meta)
    return hidden.to(device, config.dtype)
