"""Writes a plain Llama, such as SmolLM2, as a GGUF file. llama.cpp's converter takes all others."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_F32 = gguf.GGMLQuantizationType.F32


def write_gguf(
    name: str | Path,
    path: Path,
    matrices: Any = _F32,
    more: Mapping[str, Any] | None = None,
    has_tokenizer: bool = True,
    **splitting: int,
) -> None:
    """`matrices` is their `GGMLQuantizationType`, and `more` holds further tensors by name."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    _describe_model(writer, model.config)
    if has_tokenizer:
        describe_tokenizer(writer, AutoTokenizer.from_pretrained(name))
    else:
        writer.add_tokenizer_model("none")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    # llama.cpp rotates neighbouring rows of a head; Transformers pairs row i with row i + half.
    pairs = torch.arange(model.config.head_dim).view(2, -1).T.flatten()
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, len(pairs)))[:, pairs].flatten(0, 1)
        kind = matrices if weight.dim() == 2 else _F32
        rounded = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(f"{names[key.removesuffix('.weight')]}.weight", rounded, raw_dtype=kind)
    for key, values in (more or {}).items():
        writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: Any, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def describe_tokenizer(writer: Any, tokenizer: Any) -> None:
    """Takes a byte-level BPE that splits text as SmolLM2's does."""
    ids = list(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType["CONTROL" if n in added else "NORMAL"] for n in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a").input_ids[0] == tokenizer.bos_token_id)
