"""The engine options, which have llama.cpp's own names and defaults."""

import math
from collections.abc import Mapping
from typing import Any

CACHE_TYPES = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "f8_e4m3": 1,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
"""The bytes that each takes for a value."""
DEFAULTS = {
    "cache_type_k": "f16",
    "cache_type_v": "f16",
    "flash_attn": "auto",
    "n_ubatch": 512,
    "n_gpu_layers": 0,
}
ROPE_NUMBERS = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_ext_factor",
    "yarn_orig_ctx",
)
NAMES = (*DEFAULTS, "rope_scaling_type", *ROPE_NUMBERS)

_WORDS = {
    "cache_type_k": tuple(CACHE_TYPES),
    "cache_type_v": tuple(CACHE_TYPES),
    "flash_attn": ("auto", "on", "off"),
    "rope_scaling_type": ("none", "linear", "yarn"),
}
_LEAST_COUNTS = {"n_ubatch": 1, "n_gpu_layers": -1, "yarn_orig_ctx": 1}
_ALL_LAYERS = -1
_LARGEST_COUNT = 2**31 - 1


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Writes each value in one way, and adds those that are not given."""
    return DEFAULTS | {key: _as_word(v) if key in _WORDS else v for key, v in options.items()}


def on_device(device: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {"n_gpu_layers": _ALL_LAYERS, **options} if device == "gpu" else dict(options)


def flash_attention(values: Mapping[str, Any]) -> str:
    """`auto` is off for a float32 cache, which flash attention would round to 16 bits."""
    is_float32 = values["cache_type_k"] == values["cache_type_v"] == "f32"
    return "off" if is_float32 and values["flash_attn"] == "auto" else str(values["flash_attn"])


def fault(options: Mapping[str, Any], scaling_of_file: str | None) -> tuple[str, str] | None:
    """Returns what llama.cpp cannot take among the values, and the cure."""
    values = with_defaults(options)
    for key, value in values.items():
        wanted = _wanted(key, value)
        if wanted:
            return f"llama.cpp has no {key} of {options[key]!r}", f"Use {wanted}."
    is_quantized = values["cache_type_v"].startswith(("q", "iq"))
    if is_quantized and values["flash_attn"] == "off":
        return "a quantized V cache needs flash attention", "Remove 'flash_attn'."
    scaling = values.get("rope_scaling_type", scaling_of_file)
    if scaling == "none" and values.get("rope_freq_scale", 1) != 1:
        reason = "llama.cpp ignores rope_freq_scale while the rotary scaling is 'none'"
        return reason, "Set rope_scaling_type to linear or yarn."
    if "yarn_attn_factor" in values and values.get("yarn_ext_factor", scaling == "yarn"):
        return "llama.cpp works yarn_attn_factor out by itself under YaRN", "Remove it."
    return None


def _wanted(key: str, value: object) -> str | None:
    """Says what the value should be, unless it is that."""
    if key in _WORDS:
        return None if value in _WORDS[key] else f"one of {', '.join(_WORDS[key])}"
    if key in _LEAST_COUNTS:
        least = _LEAST_COUNTS[key]
        is_count = type(value) is int and least <= value <= _LARGEST_COUNT
        return None if is_count else f"a whole number, {least} or more"
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return "a number"
    if key.startswith("rope") and value <= 0:
        return "a number above 0"
    return None if value >= 0 else "a number, 0 or more"


def _as_word(value: object) -> str:
    if isinstance(value, bool):  # as YAML reads `on` and `off`
        return "on" if value else "off"
    return str(value).lower()
