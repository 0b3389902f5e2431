"""Loads and swaps weights inside vLLM's workers, which import this before they load a model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ray_eval.core.patching import replaced
from ray_eval.engines.vllm import private


@contextmanager
def _nan_until_filled() -> Iterator[None]:
    """vLLM does not miss a matrix that the files lack, and would score with uninitialized memory.

    In this mode torch fills such memory with NaN, which fails the evaluation.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


# Some quantized types have no NaN.
private.surround_loading(
    lambda config: nullcontext() if config.quantization else _nan_until_filled()
)


class Swapping:
    def can_swap(self: Any) -> bool:
        """Whether all its weights are in kinds of layers that are known to take new ones.

        Others derive something from their first weights: a CPU's experts go wrong in silence.
        """
        return not (self.model_config.quantization or self.model_config.use_mla) and all(
            isinstance(layer, private.PLAIN_LAYERS) or type(layer).__name__.endswith("Norm")
            for layer in self.get_model().modules()
            if list(layer.parameters(recurse=False))
        )

    def unbiased_layers(self: Any) -> list[str]:
        """The kinds of layers that have no bias, as checkpoints name them. vLLM would drop one."""
        model, has_bias = self.get_model(), dict[str, bool]()
        for name, layer in model.named_modules():
            if isinstance(layer, private.PLAIN_LAYERS):
                kind = name.rpartition(".")[2]
                for part in getattr(model, "packed_modules_mapping", {}).get(kind, [kind]):
                    is_biased = getattr(layer, "bias", None) is not None
                    has_bias[part] = has_bias.get(part, False) or is_biased
        return [kind for kind, is_biased in has_bias.items() if not is_biased]

    def swap(self: Any, model: str, revision: str | None) -> None:
        config, module, loaded = self.model_config, self.get_model(), set[str]()
        is_tied = getattr(config.hf_config, "tie_word_embeddings", False)
        may_be_tied = is_tied or config.word_embeddings_untied_by_checkpoint
        if may_be_tied and private.has_own_head(model, revision):
            raise ValueError("its head may differ from the embeddings that this engine ties it to.")

        config.model, config.revision, load = model, revision, module.load_weights
        with (
            replaced(module, "load_weights", lambda given: loaded.update(load(given) or ())),
            _nan_until_filled(),
        ):
            self.reload_weights()
        # vLLM only warns of these, and would score with what the last checkpoint left in them.
        if missing := sorted(dict(module.named_parameters()).keys() - loaded):
            raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}.")
        # A tied head loads nothing, and on a CPU would keep its packed copy of the old weights.
        private.repack_embeddings(module, self.vllm_config)
