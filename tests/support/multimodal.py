"""Tiny random models that wrap a language model and a vision tower, as they are published."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import tiny

_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_VIT = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_VIT = _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}
_THREE_ROWS = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}

WRAPPERS = {
    "gemma3": {
        "text_config": {
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": _VIT,
        "mm_tokens_per_image": 4,
    },
    "llama4": {
        "text_config": {
            "intermediate_size_mlp": 64,
            "num_local_experts": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 128,
        },
        "vision_config": _VIT
        | {"intermediate_size": 128, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
    },
    "mistral3": {
        "text_config": {"model_type": "mistral"},
        "vision_config": _VIT | {"head_dim": 32},
    },
    "qwen3_5": {
        "text_config": {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "rope_parameters": _THREE_ROWS
            | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
        },
        "vision_config": _QWEN_VIT,
    },
    "qwen3_vl": {
        "text_config": {"rope_parameters": _THREE_ROWS | {"mrope_section": [6, 5, 5]}},
        "vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0]},
    },
}


def model(architecture, seed=0):
    settings = WRAPPERS[architecture]
    text = tiny.SHAPE | settings["text_config"]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        architecture, **settings | {"text_config": text}, initializer_range=0.2
    )
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
