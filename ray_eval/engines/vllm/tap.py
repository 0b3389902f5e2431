"""Takes hidden states and the head from a model that vLLM has loaded. It runs on each rank."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ray_eval.engines.base import T
from ray_eval.engines.head import Head, sent_to
from ray_eval.engines.vllm import private
from ray_eval.engines.vllm.rows import Wanted, rows_before_targets

# From a quantized head, one of another width, or a pipeline's stage that has none.
_NO_PLAIN_HEAD = AttributeError, IndexError, RuntimeError, TypeError, ValueError

PerChunk = Callable[[Head, Tensor, Tensor], Tensor]
"""Makes a row for each target from the head, the states before the targets, and the targets."""


class Tap:
    """Takes the final hidden states as vLLM makes them, and holds the head that goes with them.

    Rows are told apart by their own token ids and positions, so nothing rests on vLLM's order.
    Only `finish` fetches values from the device.
    """

    def __init__(self, model: Any, head: Head) -> None:
        self._model, self._head = model, head
        self._hook: Any = None
        self._steps: list[list[Tensor]] = []
        self._chunks: list[tuple[Tensor, Tensor] | None] = []

    def listen(self) -> None:
        def note(_: Any, __: Any, inputs: dict[str, Any], hidden: Any) -> None:
            positions = inputs.get("positions")
            if isinstance(positions, Tensor) and positions.dim() == 2:
                positions = positions[0]  # time, height and width, which are equal for text
            step: list[Any] = [inputs.get("input_ids"), positions, hidden]
            if all(isinstance(part, Tensor) and len(part) == len(hidden) for part in step):
                self._steps.append([part.clone() for part in step])

        self._stop()
        self._hook = self._model.register_forward_hook(note, with_kwargs=True)

    @torch.inference_mode()
    def take(self, wanted: Wanted, per_chunk: PerChunk) -> None:
        """Of what was fed since the last call. Where rows are shared, those not found give NaN."""
        steps, self._steps = self._steps, []
        if not steps:
            self._chunks.append(None)
            return
        ids, positions, hidden = map(torch.cat, zip(*steps, strict=True))
        rows, is_found = rows_before_targets(ids.long(), positions.long(), wanted)
        states = hidden[rows].masked_fill_(~is_found[:, None], torch.nan)
        made = per_chunk(self._head, states, sent_to(hidden.device, wanted.targets))
        self._chunks.append((made, is_found.all() | wanted.is_shared))

    @torch.inference_mode()
    def finish(self, work: Callable[[Head, Tensor], T]) -> list[T]:
        """What `work` makes of the head and all the rows, or nothing if a window was not found."""
        chunks = self._chunks
        self._stop()
        if None in chunks:
            return []
        rows, are_found = zip(*filter(None, chunks), strict=True)
        is_whole = self._head.gather(torch.stack(are_found).float()).all()
        return [work(self._head, torch.cat(rows))] if is_whole else []

    def _stop(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook, self._steps, self._chunks = None, [], []


@torch.inference_mode()
def widen_logits(model: Any, config: Any) -> None:
    """Has vLLM's own head accumulate in float32, where it can."""
    for processor in private.logits_processors(model):
        before, processor.head_dtype = processor.head_dtype, torch.float32
        try:
            model.compute_logits(_sample_of_states(model, config))
        except _NO_PLAIN_HEAD:
            processor.head_dtype = before


@torch.inference_mode()
def separate_head(model: Any, config: Any) -> Head | None:
    """This rank's part of the head, if applying it apart gives the model's own logits."""
    hidden = _sample_of_states(model, config)
    with contextlib.suppress(*_NO_PLAIN_HEAD):
        processor, layer, bias = private.head_of(model, hidden)
        first, gather = private.rank_of(layer)
        size = max(processor.org_vocab_size - first, 0)
        bias = None if bias is None else bias[:size]
        head = Head(layer.weight[:size], bias, processor.scale, processor.soft_cap)
        head = replace(head, first=first, whole=processor.org_vocab_size, gather=gather)
        if head.matches(hidden, lambda gain: model.compute_logits(hidden * gain)):
            return head
    return None


def _sample_of_states(model: Any, config: Any) -> Tensor:
    hidden = torch.randn(8, config.get_hidden_size(), generator=torch.Generator().manual_seed(0))
    devices = (weight.device for weight in model.parameters() if not weight.is_meta)
    return hidden.to(next(devices), config.dtype)
