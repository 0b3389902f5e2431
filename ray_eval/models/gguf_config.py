"""Checks that a GGUF model's files are whole, and describes it as a config.json would."""

import io
import math
from typing import Any

from ray_eval.core.errors import BrokenModel
from ray_eval.core.files import Location
from ray_eval.engines.gguf_header import LONG_ROPE_FACTORS, Header, StoredTensor, read_header
from ray_eval.engines.llama_cpp import head_dtype, head_tensor
from ray_eval.models.gguf_attention import cache_layers
from ray_eval.models.sources import FolderSource

_CURE = "Download or convert it again."
_OTHER_TYPES = ("imatrix", "mmproj")


class NoLanguageModel(BrokenModel):
    """A GGUF file is one of those that come with models, such as an image encoder."""


def read_gguf_config(files: FolderSource) -> dict[str, Any]:
    """Returns as much of a config.json as the driver needs."""
    headers = [_checked_header(files.folder / name, size) for name, size in files.sizes]
    header = headers[0]
    kind = "mmproj" if header.architecture == "clip" else header.metadata.get("general.type")
    if kind in _OTHER_TYPES:
        raise NoLanguageModel(f"{files} is a GGUF file of the type {kind!r}. Give a model's file.")
    if kind == "adapter":
        raise BrokenModel(f"{files} is an adapter. Merge it into its model with llama-export-lora.")
    parts = header.metadata.get("split.count") or 1
    if parts != len(files.sizes):
        raise BrokenModel(f"{files} is one of {parts} parts. Keep the names that they came with.")
    tensors = {name: tensor for part in headers for name, tensor in part.tensors.items()}
    return {
        "model_type": header.architecture,
        "max_position_embeddings": header.of_model("context_length"),
        "hidden_size": header.of_model("embedding_length"),
        "num_hidden_layers": header.of_model("block_count"),
        "vocab_size": header.of_model("vocab_size") or header.metadata.get("tokenizer.ggml.tokens"),
        "quantization_config": {"quant_method": "gguf"},
        "head_dtype": head_dtype(head_tensor(tensors)),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors.values()),
        "rope_scaling_type": header.of_model("rope.scaling.type"),
        "cache_layers": cache_layers(header),
        **_long_rope(header, tensors),
    }


def _checked_header(file: Location, size: int) -> Header:
    try:
        with io.BufferedReader(file.open(), 2**22) as opened:
            header = read_header(opened)
    except ValueError as error:
        raise BrokenModel(f"{file}: {error}. {_CURE}") from None
    if size < header.file_size:
        raise BrokenModel(
            f"{file} is truncated: it has {size:,} of its {header.file_size:,} bytes. {_CURE}"
        )
    return header


def _long_rope(header: Header, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    if not LONG_ROPE_FACTORS & tensors.keys():
        return {}
    return {
        "rope_parameters": {"rope_type": "longrope"},
        "original_max_position_embeddings": header.of_model("rope.scaling.original_context_length"),
    }
