"""What a model's engine options mean to this product. They go by vLLM's names."""

import math
from collections.abc import Mapping
from typing import Any

TORCH = {
    "attn_implementation",
    "gpu_memory_utilization",
    "hf_overrides",
    "max_num_batched_tokens",
    "pipeline_parallel_size",
    "tensor_parallel_size",
}

# Any other option is taken to change the answer.
_NEUTRAL = {
    "download_dir",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
}
_WIDTHS = ("tensor_parallel_size", "pipeline_parallel_size")

_REFUSED = {
    "speculative decoding changes prompt log-probs": (
        "speculative_config",
        "spec_method",
        "spec_model",
        "spec_tokens",
    ),
    "it would change or drop log-probs": (
        "convert",
        "enable_prefix_caching",
        "generation_config",
        "kv_sharing_fast_prefill",
        "logits_processors",
        "logprobs_mode",
        "override_generation_config",
        "runner",
        "swa_bounded_replay",
    ),
    "it has a key of its own in the job": (
        "dtype",
        "model",
        "revision",
        "tokenizer",
        "trust_remote_code",
    ),
    "it is how checkpoints are checked and swapped": ("worker_extension_cls",),
    "it follows from the protocol's context": ("max_model_len",),
    "the job's workers are what runs in parallel": ("data_parallel_size",),
    "options are stored with the results, so a token belongs in HF_TOKEN": ("hf_token",),
}


def fault(options: Mapping[str, Any]) -> str | None:
    """What is wrong with the options, whichever engine gets them."""
    for reason, keys in _REFUSED.items():
        for key in options.keys() & keys:
            return f"the engine option {key!r} is refused: {reason}. Remove it."
    for key in options.keys() & {*_WIDTHS, "max_num_batched_tokens", "max_num_seqs"}:
        if type(options[key]) is not int or options[key] < 1:
            return f"the engine option {key!r} must be a whole number, 1 or more."
    share = options.get("gpu_memory_utilization", 1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        return "the engine option 'gpu_memory_utilization' must be a share, such as 0.8."
    return None


def beyond_torch(options: Mapping[str, Any]) -> list[str]:
    """The options that the torch engine cannot honour."""
    wide = {"tensor_parallel_size"} if options.get("tensor_parallel_size", 1) > 1 else set()
    return sorted((options.keys() - TORCH) | wide)


def width(options: Mapping[str, Any]) -> int:
    """The devices that one engine takes."""
    return math.prod(int(options.get(key, 1)) for key in _WIDTHS)


def asks_to_span_nodes(options: Mapping[str, Any]) -> bool:
    return options.get("distributed_executor_backend") == "ray"


def hides_head(options: Mapping[str, Any]) -> bool:
    """Whether vLLM's head would be on a rank that sees no ids, or its model in a CUDA graph."""
    return options.get("pipeline_parallel_size", 1) > 1 or not options.get("enforce_eager", True)


def significant(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that can change the answer."""
    return {
        key: value
        for key, value in options.items()
        if key not in _NEUTRAL and not (key in _WIDTHS and value == 1)
    }


def packs_weights(config: Mapping[str, Any]) -> bool:
    """Whether a model with this config.json keeps several weights in each integer."""
    told = config.get("quantization_config") or {}
    return told.get("quant_method") in ("gptq", "awq") or told.get("format") == "pack-quantized"


def has_linear_attention(config: Mapping[str, Any]) -> bool:
    return "linear_attention" in (config.get("layer_types") or ())


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
