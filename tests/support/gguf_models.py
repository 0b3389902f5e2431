"""Tiny models of several architectures as GGUF files, with any metadata that a test wants."""

import ctypes

import gguf
import torch

from ray_eval.check.gguf_file import describe_tokenizer
from tests.support import tiny
from tests.support.architectures import LONG_ROPE

TOKENIZER = tiny.byte_tokenizer("adds-bos", merges=[("a", "b")])
EXACT = {"cache_type_k": "f32", "cache_type_v": "f32"}
LONG_FROM = 256  # llama.cpp rounds a context up to a multiple of this

# Each has its name in llama.cpp, its settings in Transformers, and the same in a file's words.
KINDS = {
    "llama": ("llama", {}, {}),
    "gemma2": (
        "gemma2",
        {"final_logit_softcapping": 5.0, "sliding_window": 5, "query_pre_attn_scalar": 32},
        {"final_logit_softcapping": 5.0, "attention.sliding_window": 5},
    ),
    "granite": (
        "granite",
        {"logits_scaling": 3.0, "attention_multiplier": 0.25},
        {"logit_scale": 3.0, "attention.scale": 0.25},
    ),
    "phi": (
        "phi2",
        {"hidden_act": "gelu_new"},
        {"rope.dimension_count": 16, "attention.layer_norm_epsilon": 1e-5},
    ),
    "phi3": (
        "phi3",
        {
            "rope_parameters": LONG_ROPE
            | {"original_max_position_embeddings": LONG_FROM, "attention_factor": 1.0},
            "original_max_position_embeddings": LONG_FROM,
            "max_position_embeddings": 4 * LONG_FROM,
        },
        {"rope.scaling.original_context_length": LONG_FROM},
    ),
}


def model(kind="llama", seed=0, **settings):
    made = tiny.model(kind, seed, **{"vocab_size": len(TOKENIZER)} | KINDS[kind][1] | settings)
    if made.lm_head.bias is not None:
        made.lm_head.bias.data.normal_()
    return made


def write(model, path, metadata=(), *, named=None, tokenizer=TOKENIZER, more=(), **splitting):
    """`named` takes the place of the architecture's name. `more` holds further tensors."""
    config = model.config
    architecture, _, own = KINDS[config.model_type]
    writer = gguf.GGUFWriter(path, named or architecture, **splitting)
    facts = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", 0.0),
    }
    for key, value in (facts | own | dict(metadata)).items():
        kind = {bool: "bool", int: "uint32", float: "float32"}[type(value)]
        getattr(writer, f"add_{kind}")(f"{named or architecture}.{key}", value)
    describe_tokenizer(writer, tokenizer)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    for name, values in (_tensors(model, architecture) | dict(more)).items():
        writer.add_tensor(name, values.detach().numpy())
    for step in "header", "kv_data", "tensors":
        getattr(writer, f"write_{step}_to_file")()
    writer.close()
    return path


def quantized(file, kind):
    """Has llama.cpp quantize the file, head and all."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    path = file.with_name(f"{kind}.gguf")
    assert llama_cpp.llama_model_quantize(bytes(file), bytes(path), ctypes.byref(settings)) == 0
    return path


def _tensors(model, architecture):
    config = model.config
    (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.TensorNameMap(code, config.num_hidden_layers)
    pairs = torch.arange(config.head_dim).view(2, -1).T.flatten()
    tensors = {}
    for key, weight in model.named_parameters():
        if architecture in ("llama", "granite") and ("q_proj" in key or "k_proj" in key):
            weight = weight.unflatten(0, (-1, len(pairs)))[:, pairs].flatten(0, 1)
        if architecture == "gemma2" and "norm" in key:
            weight = weight + 1
        tensors[names.get_name(key, (".weight", ".bias"))] = weight
    if architecture == "phi3":
        for kind in "short", "long":
            tensors[f"rope_factors_{kind}.weight"] = torch.tensor(LONG_ROPE[f"{kind}_factor"])
    return tensors
