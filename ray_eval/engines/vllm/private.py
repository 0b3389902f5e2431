"""Holds every use of vLLM beyond its documented interface.

The names that are imported first guard the numbers. Without one, the probe fails and `auto` takes
another engine. Without any other, vLLM itself still scores correctly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ray_eval.core.patching import find, replaced, replaced_if_found
from ray_eval.engines.head import Gather, one_rank

PLAIN_LAYERS = LinearBase, VocabParallelEmbedding, torch.nn.Embedding
_GET_LOGITS = LogitsProcessor._get_logits
_LOAD_MODEL = BaseModelLoader.load_model


def set_prefill_chunk(llm: Any, tokens: int) -> None:
    with suppress(AttributeError):  # it keeps the size that it started with
        llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = tokens


def shut_down(llm: Any) -> None:
    with suppress(AttributeError):  # it ends when it is collected
        llm.llm_engine.engine_core.shutdown()


def logits_processors(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LogitsProcessor)]


def head_of(model: Any, hidden: torch.Tensor) -> tuple[Any, Any, Any]:
    """Returns the processor, the layer and the bias with which the model makes logits."""
    calls = []

    def noted(processor: Any, *arguments: Any, **more: Any) -> Any:
        calls.append((processor, *arguments))
        return _GET_LOGITS(processor, *arguments, **more)

    with replaced(LogitsProcessor, "_get_logits", noted):
        model.compute_logits(hidden)
    (call,) = calls
    processor, _, layer, bias = call[:4]
    return processor, layer, bias


def rank_of(head: Any) -> tuple[int, Gather]:
    """Returns the first id of this rank's part of the head, and how to gather from the ranks."""
    first = head.shard_indices.padded_org_vocab_start_index
    gather = _from_all_ranks if head.tp_size > 1 else one_rank
    return first, gather


def _from_all_ranks(tensor: torch.Tensor) -> Any:
    return tensor_model_parallel_all_gather(tensor[None].contiguous(), dim=0)


def uses_v2_runner(config: Any) -> bool:
    """In doubt it says no, which leaves more room for logits."""
    return bool(getattr(config, "use_v2_model_runner", False))


def surround_loading(guard: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Makes every later model load inside the context that `guard` returns for its config."""

    def guarded(loader: Any, vllm_config: Any, model_config: Any, **more: Any) -> Any:
        with guard(model_config):
            return _LOAD_MODEL(loader, vllm_config, model_config, **more)

    BaseModelLoader.load_model = guarded


def keeping_transformers_classes() -> AbstractContextManager[None]:
    """Lets vLLM rewrite only its own classes for `torch.compile`.

    It runs Pythia, OLMo and others on Transformers' classes, which once rewritten need vLLM to run.
    """
    name = "vllm.compilation.decorators:_support_torch_compile"
    prepare = find(name)

    def if_its_own(cls: type, *arguments: Any, **more: Any) -> Any:
        return prepare(cls, *arguments, **more) if cls.__module__.startswith("vllm.") else cls

    return replaced_if_found(name, if_its_own)


# Only a swap calls these two, and after one that fails, the model is loaded afresh.


def has_own_head(model: str, revision: str | None) -> bool:
    from vllm.transformers_utils.config import checkpoint_has_lm_head

    return bool(checkpoint_has_lm_head(model, revision=revision))


def repack_embeddings(model: Any, vllm_config: Any) -> None:
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(vllm_config):
        for layer in model.modules():
            if isinstance(layer, VocabParallelEmbedding):
                layer.quant_method.process_weights_after_loading(layer)


def cpu_has_heads_of(size: int) -> bool:
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    return bool(CPUAttentionBackend.supports_head_size(size))
