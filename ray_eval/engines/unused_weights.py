"""Refuses weights that a model has no use for. Dropping them would change its answers."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ray_eval.core.files import Location

_HARMLESS = re.compile(
    # Buffers that older versions saved.
    r"rotary_emb\.|inv_freq$|(attn|attention)\.(masked_)?bias$|position_ids$|causal_mask$"
    r"|_extra_state$|\.[kv]_scale$"
    # The towers of other media.
    r"|vision|visual|image|audio|speech|multi_modal|mm_projector"
    # Heads that draft tokens, or that were trained for other tasks.
    r"|(^|\.)(mtp|draft|medusa|nextn|eagle|v_head|value_head|multiple_choice_head|pooler)"
    r"|^score\.|seq_relationship"
)
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.")
_OF_QUANTIZERS = re.compile(r"[._](weight_scale(_inv)?|scale_weight|weight_packed|qweight|SCB)$")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
_LONGEST_HEADER = 10**8


def check_none_matter(
    unused: Iterable[str], config: Mapping[str, Any], allowed: Collection[str]
) -> None:
    """Raises unless each unused weight is harmless, or matches a pattern that the job allows."""
    layers = _layer_count(config)
    drafts = config.get("num_nextn_predict_layers") or 0

    def matters(name: str) -> bool:
        is_draft = 0 < layers <= _layer_of(name) < layers + drafts
        is_allowed = any(fnmatchcase(name, pattern) for pattern in allowed)
        return not (is_draft or is_allowed or _HARMLESS.search(name))

    left = sorted(name for name in unused if matters(name))
    if left:
        is_quantized = any(_OF_QUANTIZERS.search(name) for name in left)
        cause = "lacks their quantization_config" if is_quantized else "is another model's"
        raise ValueError(
            f"it does not use {len(left)} weights in its files, such as {left[0]}. Perhaps "
            f"config.json {cause}. If they do not matter, list them under 'unused_weights'."
        )


def check_files(
    names: Collection[str],
    config: Mapping[str, Any],
    options: Mapping[str, Any],
    allowed: Collection[str],
    unbiased: Collection[str] = (),
) -> None:
    """Finds unused weights by their names. `unbiased` names the kinds of layers with no bias."""
    is_quantized = (
        config.get("quantization_config")
        or config.get("compression_config")
        or options.get("quantization")
        or any(re.fullmatch(r".*quant.*\.json", name) for name in names)
    )
    layers = 0 if config.get("is_encoder_decoder") else _layer_count(config)
    absent_biases = [[layer, "bias"] for layer in unbiased]

    def is_unused(name: str) -> bool:
        if 0 < layers <= _layer_of(name):
            return True
        if is_quantized:
            return False
        return bool(_OF_QUANTIZERS.search(name)) or name.split(".")[-2:] in absent_biases

    check_none_matter([name for name in names if is_unused(name)], config, allowed)


def names_in(folder: Location) -> list[str]:
    """Lists a model's files and the weights in its safetensors, or nothing without weights."""
    files = list(folder.files())
    weights: list[str] = []
    for file in files:
        if not re.fullmatch(r"model(-.*)?\.safetensors", file):
            continue
        with (folder / file).open() as opened:
            length = min(int.from_bytes(opened.read(8), "little"), _LONGEST_HEADER)
            try:
                weights += json.loads(opened.read(length))
            except ValueError:  # the loader will say what is wrong with it
                continue
    return files + weights if weights else []


def _layer_count(config: Mapping[str, Any]) -> int:
    for key in _LAYER_COUNTS:
        if isinstance(config.get(key), int):
            return int(config[key])
    return 0


def _layer_of(name: str) -> int:
    match = _LAYER.search(name)
    return int(match[1]) if match else -1
