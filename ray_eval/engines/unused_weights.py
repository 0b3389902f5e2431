"""Weights that a model has no place for. Dropped in silence, they would change its answers."""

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
    """`allowed` holds the job's own patterns."""
    layers, drafts = _layers(config), config.get("num_nextn_predict_layers") or 0
    left = sorted(
        name
        for name in unused
        if not _HARMLESS.search(name)
        and not (layers and layers <= _layer_of(name) < layers + drafts)
        and not any(fnmatchcase(name, pattern) for pattern in allowed)
    )
    if left:
        is_quantized = any(map(_OF_QUANTIZERS.search, left))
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
    """As far as their names tell. `unbiased` holds the kinds of layers that have no bias."""
    is_plain = not (
        config.get("quantization_config")
        or config.get("compression_config")
        or options.get("quantization")
        or any(re.fullmatch(r".*quant.*\.json", name) for name in names)
    )
    layers = 0 if config.get("is_encoder_decoder") else _layers(config)
    biases = tuple(f"{layer}.bias" for layer in unbiased)
    unused = (
        name
        for name in names
        if (is_plain and (_OF_QUANTIZERS.search(name) or ".".join(name.split(".")[-2:]) in biases))
        or 0 < layers <= _layer_of(name)
    )
    check_none_matter(unused, config, allowed)


def names_in(folder: Location) -> list[str]:
    """Of its files, and of the weights in those that a loader would take. Empty without any."""
    files, names = list(folder.files()), list[str]()
    for file in (n for n in files if re.fullmatch(r"model(-.*)?\.safetensors", n)):
        with (folder / file).open() as opened:
            length = min(int.from_bytes(opened.read(8), "little"), _LONGEST_HEADER)
            try:
                names += json.loads(opened.read(length))
            except ValueError:  # the loader says what is wrong with it
                continue
    return names and files + names


def _layers(config: Mapping[str, Any]) -> int:
    return next((config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)), 0)


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.search(name)) else -1
