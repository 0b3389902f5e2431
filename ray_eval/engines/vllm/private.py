"""Holds every use of vLLM beyond its documented interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.transformers_utils.config import checkpoint_has_lm_head

from ray_eval.core.patching import replaced
from ray_eval.engines.head import Gather, one_rank

PLAIN_LAYERS = LinearBase, VocabParallelEmbedding, torch.nn.Embedding


def set_prefill_chunk(llm: Any, tokens: int) -> None:
    llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = tokens


def shut_down(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()


def logits_processors(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LogitsProcessor)]


def head_of(model: Any, hidden: torch.Tensor) -> tuple[Any, Any, Any]:
    """Returns the processor, the layer and the bias with which the model makes logits."""
    get_logits = LogitsProcessor._get_logits
    calls = []

    def noted(processor: Any, *arguments: Any, **more: Any) -> Any:
        calls.append((processor, *arguments))
        return get_logits(processor, *arguments, **more)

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
    return bool(config.use_v2_model_runner)


def surround_loading(guard: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Makes every later model load inside the context that `guard` returns for its config."""
    load = BaseModelLoader.load_model

    def guarded(loader: Any, vllm_config: Any, model_config: Any, **more: Any) -> Any:
        with guard(model_config):
            return load(loader, vllm_config, model_config, **more)

    BaseModelLoader.load_model = guarded


def has_own_head(model: str, revision: str | None) -> bool:
    return bool(checkpoint_has_lm_head(model, revision=revision))


def repack_embeddings(model: Any, vllm_config: Any) -> None:
    with set_current_vllm_config(vllm_config):
        for layer in model.modules():
            if isinstance(layer, VocabParallelEmbedding):
                layer.quant_method.process_weights_after_loading(layer)


def cpu_has_heads_of(size: int) -> bool:
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    return bool(CPUAttentionBackend.supports_head_size(size))
