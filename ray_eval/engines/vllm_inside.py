"""What reaches into a model that vLLM has loaded: its hidden states, its head and its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import Head


class NotSeen(Exception):
    """A window did not pass through the model in one piece."""


class Tap:
    """Takes the final hidden states as vLLM makes them, and applies the head to the scored ones.

    Rows are told apart by their own token ids and positions, so nothing rests on vLLM's order.
    """

    def __init__(self, model: Any, head: Head) -> None:
        self._model, self._head = model, head
        self._steps: list[list[Tensor]] = []

    @classmethod
    @torch.inference_mode()
    def on(cls, model: Any, config: Any) -> "Tap | None":
        """None unless the head can be taken out."""
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if len(processors) != 1 or config.head_dtype != config.dtype:
            return None
        (processor,) = processors
        hidden = torch.randn(
            8, config.get_hidden_size(), generator=torch.Generator().manual_seed(0)
        )
        hidden = hidden.to(next(model.parameters()).device, config.dtype)
        try:
            with patch.object(processor, "_get_logits", wraps=processor._get_logits) as spy:
                model.compute_logits(hidden)
            _, layer, bias, *_ = spy.call_args.args
            size = processor.org_vocab_size
            bias = None if bias is None else bias[:size]
            head = Head(layer.weight[:size], bias, processor.scale, processor.soft_cap)
            is_right = head.matches(hidden, lambda gain: model.compute_logits(hidden * gain))
        except (AttributeError, RuntimeError):  # a quantized head, or one of another width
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

    def logprobs(self, windows: Sequence[Window]) -> Tensor:
        """Of the targets of windows that were fed while it listened."""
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
        return self._head.logprobs(hidden[places], targets)


def _starts(ids: Any, positions: Any) -> dict[bytes, int]:
    """By its ids, the first row of each sequence that lies there in one piece."""
    starts = np.flatnonzero(positions == 0)
    return {
        ids[start:end].tobytes(): start
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False)
        if np.array_equal(positions[start:end], np.arange(end - start))
    }


def can_reload(worker: Any) -> bool:
    """Whether all its weights are in kinds of layers that are known to take new ones.

    Others derive something from their first weights: a CPU's experts go wrong in silence.
    """
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    plain = LinearBase, VocabParallelEmbedding, torch.nn.Embedding
    return not (worker.model_config.quantization or worker.model_config.use_mla) and all(
        isinstance(layer, plain) or type(layer).__name__.endswith("Norm")
        for layer in worker.get_model().modules()
        if list(layer.parameters(recurse=False))
    )


def reload_weights(worker: Any, model: str, revision: str | None) -> None:
    """Runs in each of vLLM's workers."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    module, loaded = worker.get_model(), set[str]()
    load = module.load_weights
    worker.model_config.model, worker.model_config.revision = model, revision
    with patch.object(module, "load_weights", lambda weights: loaded.update(load(weights) or ())):
        worker.reload_weights()
    # vLLM only warns of these, and would score with what the last checkpoint left in them.
    if missing := sorted(dict(module.named_parameters()).keys() - loaded):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}.")
    # A tied head loads nothing, and on a CPU would keep its packed copy of the old weights.
    with set_current_vllm_config(worker.vllm_config):
        for layer in module.modules():
            if isinstance(layer, VocabParallelEmbedding):
                layer.quant_method.process_weights_after_loading(layer)
