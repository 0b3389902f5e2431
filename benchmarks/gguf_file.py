"""Converts a Llama with SmolLM2's tokenizer to GGUF, for llama.cpp's programs."""

import json
import subprocess

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M"


def write_quantized(name, folder, llama_cpp):
    """By kind, the float32 file and those that llama-quantize makes of it."""
    files = {kind: folder / f"{kind}.gguf" for kind in ("F32", "Q8_0", "Q4_0")}
    write_gguf(name, files["F32"])
    for kind in "Q8_0", "Q4_0":
        command = [llama_cpp / "llama-quantize", files["F32"], files[kind], kind]
        subprocess.run(command, check=True, capture_output=True)
    return files


def write_gguf(name, path, matrices=gguf.GGMLQuantizationType.F32, more=(), **splitting):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    _describe_model(writer, model.config)
    describe_tokenizer(writer, AutoTokenizer.from_pretrained(name))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    # llama.cpp rotates neighbouring rows of a head; Transformers pairs row i with row i + half.
    pairs = torch.arange(model.config.head_dim).view(2, -1).T.flatten()
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, len(pairs)))[:, pairs].flatten(0, 1)
        kind = matrices if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        rounded = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(f"{names[key.removesuffix('.weight')]}.weight", rounded, raw_dtype=kind)
    for key, values in dict(more).items():
        writer.add_tensor(key, values)
    for step in "header", "kv_data", "tensors":
        getattr(writer, f"write_{step}_to_file")()
    writer.close()


def _describe_model(writer, config):
    facts = {
        "file_type": gguf.LlamaFileType.ALL_F32,
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_dimension_count": config.head_dim,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }
    _add(writer, facts)


def describe_tokenizer(writer, tokenizer):
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    facts = {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(list(ids)),
        "token_types": [gguf.TokenType["CONTROL" if n in added else "NORMAL"] for n in ids],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer("a").input_ids[0] == tokenizer.bos_token_id,
    }
    _add(writer, facts)


def _add(writer, facts):
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
