"""Extends each of vLLM's workers. They import this before they load a model."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ray_eval.core.errors import summarize
from ray_eval.core.patching import replaced
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.vllm import private, settings
from ray_eval.engines.vllm.tap import Tap, separate_head, widen_logits


class Extension:
    """vLLM mixes this into its worker, and the engine calls its methods by name."""

    def describe_hardware(self, device: str, width: int) -> str:
        return describe_hardware(device, torch.get_num_threads(), width)

    def widen_logits(self: Any) -> None:
        widen_logits(self.get_model(), self.model_config)

    def attach_tap(self: Any) -> bool:
        head = separate_head(self.get_model(), self.model_config)
        self.tap = Tap(self.get_model(), head) if head else None
        return head is not None

    def ask_tap(self: Any, method: str, *arguments: object) -> Any:
        return getattr(self.tap, method)(*arguments)

    def can_swap(self: Any) -> bool:
        """Tells whether all its weights are in kinds of layers that are known to take new ones.

        Other layers derive something from their first weights, and would go wrong in silence.
        """
        if self.model_config.quantization or self.model_config.use_mla:
            return False
        return all(
            isinstance(layer, private.PLAIN_LAYERS) or type(layer).__name__.endswith("Norm")
            for layer in self.get_model().modules()
            if list(layer.parameters(recurse=False))
        )

    def unbiased_layers(self: Any) -> list[str]:
        """Names the kinds of layers that have no bias. vLLM would drop a checkpoint's."""
        model = self.get_model()
        fused = getattr(model, "packed_modules_mapping", {})
        kinds = set()
        biased = set()
        for name, layer in model.named_modules():
            if isinstance(layer, private.PLAIN_LAYERS):
                kind = name.rpartition(".")[2]
                in_checkpoints = fused.get(kind, [kind])
                kinds.update(in_checkpoints)
                if getattr(layer, "bias", None) is not None:
                    biased.update(in_checkpoints)
        return sorted(kinds - biased)

    def swap(self: Any, model: str, revision: str | None) -> None:
        config = self.model_config
        is_tied = getattr(config.hf_config, "tie_word_embeddings", False)
        may_be_tied = is_tied or config.word_embeddings_untied_by_checkpoint
        if may_be_tied and private.has_own_head(model, revision):
            raise ValueError("its head may differ from the embeddings that this engine ties it to.")

        module = self.get_model()
        load_weights = module.load_weights
        loaded: set[str] = set()

        def load_and_note(weights: Any) -> None:
            loaded.update(load_weights(weights) or ())

        config.model = model
        config.revision = revision
        with replaced(module, "load_weights", load_and_note), _nan_until_filled():
            self.reload_weights()
        # vLLM only warns of these, and would score with what the last checkpoint left in them.
        missing = dict(module.named_parameters()).keys() - loaded
        if missing:
            raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
        # A tied head loads nothing, and on a CPU would keep its packed copy of the old weights.
        private.repack_embeddings(module, self.vllm_config)


@contextmanager
def _nan_until_filled() -> Iterator[None]:
    """Has torch fill new tensors with NaN, so that a matrix that the files lack fails the model.

    vLLM would not miss it, and would score with uninitialized memory.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


@contextmanager
def _guard_loading(config: Any) -> Iterator[None]:
    with ExitStack() as guards:
        if not config.quantization:  # Some quantized types have no NaN.
            guards.enter_context(_nan_until_filled())
        if config.enforce_eager:  # Nothing will be compiled.
            guards.enter_context(private.keeping_transformers_classes())
        yield


class _StartErrors(logging.Handler):
    """Writes why a rank did not start to a file that the engine reads. vLLM only logs that."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        file = Path(os.environ.get(settings.RANK_ERRORS, ""))
        if error and "WorkerProc" in str(record.msg) and file.is_file():
            with file.open("a") as opened:
                print(summarize(error), file=opened)


private.surround_loading(_guard_loading)
logging.getLogger("vllm").addHandler(_StartErrors(logging.ERROR))
