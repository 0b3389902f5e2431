"""Works out from a model's config how large its KV cache is.

It counts the keys and values that attention keeps for one sequence. It leaves out a recurrent
layer's state, which does not grow with the context, and whatever an engine reserves beyond need.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray_eval.engines import catalog
from ray_eval.models.checkpoint import Checkpoint

Config = Mapping[str, Any]

# These keys bring a kind of layer or of attention that only `layer_types` could account for.
_HYBRID = re.compile(
    r"mamba|ssm|conv|state_size|linear_|hybrid|block_type|attn_layer|attn_type|attention_type"
    r"|full_att|rescale_every|lru_"
)
# And these change the cache in ways that are not followed here.
_UNUSUAL = re.compile(
    r"attn_config|kv_channels|num_kv_heads|n_head_kv|multi_query|global_head|global_key|swa_"
    r"|per_layer_config|block_configs|index_|cross_attention_layers|decoder_layers|loop|ut_steps"
    r"|heads_per_layer|zero_expert|dim_head|d_head"
)
_UNUSUAL_TYPES = ("mimo_v2_flash",)  # whose code departs from what the config says
_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "mlp", "moe")
# Older configs have no `layer_types`. Every nth layer sees the whole context, and with 0 none does.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4} | dict.fromkeys(
    ["mistral", "mixtral", "phi3", "phimoe", "starcoder2"], 0
)


class Layer(NamedTuple):
    """Holds the numbers that a layer keeps for each token."""

    keys: int
    values: int
    window: int | None = None
    """The most tokens that it keeps."""


def cache_size(checkpoint: Checkpoint, engine: str, dtype: str, context: int) -> int | None:
    """Returns the bytes for a sequence of this length, or None if they cannot be known."""
    config = checkpoint.config
    layers = config["cache_layers"] if checkpoint.is_gguf else layers_of(config)
    entry = catalog.named(engine).cache_bytes(dtype, checkpoint.given.engine_options)
    quantization = config.get("quantization_config") or {}
    has_own_type = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if layers is None or entry is None or has_own_type:
        return None
    key_bytes, value_bytes = entry
    return round(
        sum(
            (keys * key_bytes + values * value_bytes) * min(window or context, context)
            for keys, values, window in layers
        )
    )


def layers_of(config: Config) -> list[Layer] | None:
    """Returns the layers that keep a cache, by a config.json, or None if that leaves a doubt."""
    kinds = config.get("layer_types") or _implied_kinds(config)
    shape = _shape(config)
    is_unusual = _has_key(config, _UNUSUAL) or config.get("model_type") in _UNUSUAL_TYPES
    if not isinstance(kinds, list) or not shape or is_unusual:
        return None
    windows = {
        "full_attention": None,
        "attention": None,
        "sliding_attention": _number(config, "sliding_window") or 0,
        "chunked_attention": _number(config, "attention_chunk_size") or 0,
    }
    own = kinds[: len(kinds) - (_number(config, "num_kv_shared_layers") or 0)]
    kept = [windows.get(str(kind), 0) for kind in own if kind not in _WITHOUT_CACHE]
    return None if 0 in kept else [Layer(*shape, window) for window in kept]


def _implied_kinds(config: Config) -> list[str] | None:
    count = _number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if not count or _has_key(config, _HYBRID) or config.get("attention_chunk_size"):
        return None
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return ["full_attention"] * count
    every = _FULL_EVERY.get(str(config.get("model_type")))
    if every is None:
        return None
    every = _number(config, "sliding_window_pattern") or every
    return [
        "full_attention" if every and number % every == 0 else "sliding_attention"
        for number in range(1, count + 1)
    ]


def _shape(config: Config) -> tuple[int, int] | None:
    """Returns the length of a token's keys in a layer, and of its values."""
    latent = _number(config, "kv_lora_rank")
    if latent:  # one vector stands for both
        return latent + (_number(config, "qk_rope_head_dim") or 0), 0
    heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    width = _number(config, "hidden_size", "n_embd", "d_model")
    if not heads or not width or isinstance(config.get("num_key_value_heads"), list):
        return None
    # A config leaves out what is its architecture's default.
    usual = 256 if str(config.get("model_type")).startswith("gemma") else width // heads
    key_length = _number(config, "head_dim") or usual
    kv_heads = _number(config, "num_key_value_heads") or heads
    return kv_heads * key_length, kv_heads * (_number(config, "v_head_dim") or key_length)


def _has_key(config: Config, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(key) for key, value in config.items() if value)


def _number(config: Config, *keys: str) -> int | None:
    values = (config.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
