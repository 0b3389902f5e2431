"""The KV cache's size, against what llama.cpp allocates and what Transformers keeps."""

import json
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from ray_eval import Model
from ray_eval.models.kv_cache import cache_size
from tests.support import gguf_models, qwen_gguf, tiny
from tests.support.finding import find_checkpoint

CONTEXT = 2**15
WINDOW = 256
MICRO_BATCH = 256
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}

# It loads each file with each pair of cache types, as llama.cpp's own programs would.
ALLOCATE = f"""
import json, sys
import llama_cpp as c
for file, keys, values in json.loads(sys.argv[1]):
    print("CASE", file=sys.stderr, flush=True)
    model = c.llama_model_load_from_file(file.encode(), c.llama_model_default_params())
    settings = c.llama_context_default_params()
    settings.n_ctx, settings.n_ubatch, settings.swa_full = {CONTEXT}, {MICRO_BATCH}, False
    settings.type_k, settings.type_v = keys, values
    c.llama_free(c.llama_init_from_model(model, settings))
"""


def size_of(source, engine, dtype, context, **options):
    model = Model(source=source, engine_options=options)
    return cache_size(find_checkpoint(model), engine, dtype, context)


def write_shapes(path, architecture, facts, layers):
    """Writes a file whose layers hold tensors of zeros, by their names and shapes."""
    writer = gguf.GGUFWriter(path, architecture)
    usual = {"context_length": CONTEXT, "embedding_length": 64, "feed_forward_length": 64}
    usual |= {"block_count": len(layers), "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in (usual | facts).items():
        kind = {int: "uint32", float: "float32", list: "array"}[type(value)]
        getattr(writer, f"add_{kind}")(f"{architecture}.{key}", value)
    gguf_models.describe_tokenizer(writer, gguf_models.TOKENIZER)
    shapes = {"token_embd": (len(gguf_models.TOKENIZER), 64), "output_norm": 64}
    every = dict.fromkeys(["attn_norm", "ffn_norm"], 64)
    every |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (64, 64))
    for number, own in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in (every | own).items()}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    for step in "header", "kv_data", "tensors":
        getattr(writer, f"write_{step}_to_file")()
    writer.close()
    return path


def test_it_is_what_llama_cpp_allocates(tmp_path):
    def lengths(key, value):
        return {"attention.key_length": key, "attention.value_length": value}

    grouped = tiny.model("llama", vocab_size=259, num_key_value_heads=1, head_dim=64)
    sliding = gguf_models.model("gemma2", num_hidden_layers=3)
    qwen_gguf.write(qwen_gguf.model(), gguf_models.TOKENIZER, tmp_path / "hybrid.gguf")
    norms = {"attn_q_norm": 32, "attn_k_norm": 32, "attn_output": (64, 128)}
    files = {
        "grouped": gguf_models.write(grouped, tmp_path / "grouped.gguf", lengths(64, 64)),
        "sliding": gguf_models.write(
            sliding, tmp_path / "sliding.gguf", {"attention.sliding_window": WINDOW}
        ),
        "hybrid": tmp_path / "hybrid.gguf",
        "by layer": write_shapes(
            tmp_path / "layers.gguf",
            "openelm",
            {"attention.head_count": [4, 4], "attention.head_count_kv": [1, 4]} | lengths(32, 32),
            [norms | {"attn_qkv": (32 * (4 + 2 * heads), 64)} for heads in (1, 4)],
        ),
        "latent": write_shapes(
            tmp_path / "latent.gguf",
            "deepseek2",
            {"attention.head_count": 2, "attention.head_count_kv": 1, "rope.dimension_count": 32}
            | {"attention.q_lora_rank": 0, "attention.kv_lora_rank": 64}
            | {"attention.key_length_mla": 48, "attention.value_length_mla": 16}
            | {"leading_dense_block_count": 1, "expert_feed_forward_length": 8}
            | {"expert_shared_count": 0, **lengths(96, 64)},
            [
                {"attn_q": (96, 64), "attn_kv_a_mqa": (96, 64), "attn_kv_a_norm": 64}
                | {"attn_k_b": (2, 64, 16), "attn_v_b": (2, 16, 64), "attn_output": (64, 32)}
            ],
        ),
    }
    cases = [(name, "f16", "f16") for name in files]
    cases += [("grouped", "q8_0", "q4_0"), ("grouped", "f32", "q5_1")]
    codes = gguf.GGMLQuantizationType
    asked = [(str(files[name]), codes[k.upper()], codes[v.upper()]) for name, k, v in cases]
    command = [sys.executable, "-c", ALLOCATE, json.dumps(asked)]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr

    for (name, keys, values), own in zip(cases, log.split("CASE")[1:], strict=True):
        buffers = [float(mib) for mib in re.findall(r"KV buffer size = +([\d.]+) MiB", own)]
        size = size_of(
            files[name], "llama-cpp", "float32", CONTEXT, cache_type_k=keys, cache_type_v=values
        )
        if name == "sliding":  # llama.cpp adds room for a micro-batch to each of two windows
            size += 2 * MICRO_BATCH * 2 * 64 * 2
        assert size / 2**20 == pytest.approx(sum(buffers), abs=0.01), own


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"head_dim": None, "num_key_value_heads": None}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 8}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "num_hidden_layers": 3}),
        ("qwen2", {"sliding_window": 5}),  # which it does not use
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("deepseek_v3", {**LATENT, "head_dim": 8}),
    ],
)
def test_it_is_what_transformers_keeps(tmp_path, architecture, settings):
    model = tiny.model(architecture, **settings)
    model.config.save_pretrained(tmp_path)
    tiny.byte_tokenizer("eos").save_pretrained(tmp_path)
    with torch.no_grad():
        cache = model(torch.zeros(1, 20, dtype=torch.long), use_cache=True).past_key_values
    kept = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            tokens = layer.keys.shape[-2]  # a sliding layer drops one until the next token comes
            kept += (
                (layer.keys.nbytes + layer.values.nbytes) // tokens * (tokens + layer.is_sliding)
            )
    assert size_of(tmp_path, "torch", "float32", 20) == kept
    assert size_of(tmp_path, "vllm", "bfloat16", 20) == kept / 2
    assert size_of(tmp_path, "vllm", "bfloat16", 20, kv_cache_dtype="fp8") == kept / 4
    assert size_of(tmp_path, "vllm", "bfloat16", 20, kv_cache_dtype="nvfp4") is None


@pytest.mark.parametrize(
    ("keys", "tokens_by_layer"),
    [
        ({"model_type": "gemma2", "sliding_window": 5}, [5, 20, 5]),  # from before layer_types
        ({"model_type": "new", "sliding_window": 5}, None),
        ({"model_type": "jamba", "attn_layer_period": 8}, None),
        ({"layer_types": ["full_attention", "new_attention", "full_attention"]}, None),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, None),
        ({"num_attention_heads": None}, None),
    ],
)
def test_a_config_that_leaves_a_doubt_gives_no_size(tmp_path, keys, tokens_by_layer):
    config = {"model_type": "llama", **tiny.SHAPE, "num_hidden_layers": 3, **keys}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.byte_tokenizer("eos").save_pretrained(tmp_path)
    expected = tokens_by_layer and sum(tokens_by_layer) * 2 * 64 * 4
    assert size_of(tmp_path, "torch", "float32", 20) == expected
