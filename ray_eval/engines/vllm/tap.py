"""Reaches into a model that vLLM has loaded, for its hidden states and its head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import Head
from ray_eval.engines.vllm import private


class NotSeen(Exception):
    """A window did not pass through the model in one piece."""


class Tap:
    """Takes the final hidden states as vLLM makes them, and holds the head that goes with them.

    Rows are told apart by their own token ids and positions, so nothing rests on vLLM's order.
    """

    def __init__(self, model: Any, head: Head) -> None:
        self._model, self.head = model, head
        self._steps: list[list[Tensor]] = []

    @classmethod
    @torch.inference_mode()
    def on(cls, model: Any, config: Any) -> "Tap | None":
        """None unless the head can be taken out."""
        processors = private.logits_processors(model)
        if len(processors) != 1 or config.head_dtype != config.dtype:
            return None
        (processor,) = processors
        hidden = torch.randn(
            8, config.get_hidden_size(), generator=torch.Generator().manual_seed(0)
        )
        hidden = hidden.to(next(model.parameters()).device, config.dtype)
        try:
            layer, bias = private.head_of(model, processor, hidden)
            size = processor.org_vocab_size
            bias = None if bias is None else bias[:size]
            head = Head(layer.weight[:size], bias, processor.scale, processor.soft_cap)
            is_right = head.matches(hidden, lambda gain: model.compute_logits(hidden * gain))
        except (
            AttributeError,
            IndexError,
            RuntimeError,
        ):  # a quantized head, or one of another width
            return None
        return cls(model, head) if is_right else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(_: Any, __: Any, inputs: dict[str, Any], hidden: Any) -> None:
            step: list[Any] = [inputs.get("input_ids"), inputs.get("positions"), hidden]
            if all(isinstance(part, Tensor) and len(part) == len(hidden) for part in step):
                self._steps.append([part.clone() for part in step])

        self._steps = []
        with self._model.register_forward_hook(note, with_kwargs=True):
            yield

    def states_and_targets(self, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
        """Of windows that were fed while it listened."""
        if not self._steps:
            raise NotSeen
        ids, positions, hidden = map(torch.cat, zip(*self._steps, strict=True))
        self._steps = []
        starts = _starts(ids.cpu().numpy().astype(np.int64), positions.cpu().numpy())
        try:
            rows = [starts[w.ids[:-1].tobytes()] + np.flatnonzero(w.targets[1:]) for w in windows]
        except KeyError:
            raise NotSeen from None
        places, targets = (
            torch.from_numpy(np.concatenate(parts)).to(hidden.device)
            for parts in (rows, [window.ids[window.targets] for window in windows])
        )
        return hidden[places], targets


def _starts(ids: Any, positions: Any) -> dict[bytes, int]:
    """By its ids, the first row of each sequence that lies there in one piece."""
    starts = np.flatnonzero(positions == 0)
    return {
        ids[start:end].tobytes(): start
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False)
        if np.array_equal(positions[start:end], np.arange(end - start))
    }
