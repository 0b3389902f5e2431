"""Has Transformers read a GGUF model, and makes up for what it leaves out in silence."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_eval.core.patching import replaced
from ray_eval.engines.torch.gguf_header import Header, parts_of, read_header

_ROPE_FACTORS = "rope_freqs.weight"
_LONG_ROPE_FACTORS = {"rope_factors_long.weight", "rope_factors_short.weight"}
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}  # by their layers; they scale attention their own way
# Where a file does not say, llama.cpp adds BOS for these kinds of tokenizers.
_ADDING_BOS = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}


class GgufModel:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._parts = [self._path.with_name(name) for name in parts_of(self._path.name)]

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """For `from_pretrained`, which inside the block sees a split model as one file."""
        import gguf
        from transformers import modeling_gguf_pytorch_utils as converter

        reader = self._reader
        with (
            replaced(gguf, "GGUFReader", lambda _: reader),
            replaced(converter, "tqdm", lambda tensors, **_: tensors),
        ):
            yield {
                "pretrained_model_name_or_path": str(self._path.parent),
                "gguf_file": str(self._path),
            }

    @property
    def adds_bos(self) -> bool:
        told = self._header.metadata
        kinds = {told.get("tokenizer.ggml.model"), told.get("tokenizer.ggml.pre")}
        return bool(told.get("tokenizer.ggml.add_bos_token", kinds & _ADDING_BOS))

    def settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The overrides, and what llama.cpp knows of this model that its file does not say."""
        of_model = self._header.of_model
        is_long = any(tensor.name in _LONG_ROPE_FACTORS for tensor in self._reader.tensors)
        scaling = "LongRoPE" if is_long else of_model("rope.scaling.type")
        if scaling not in (None, "none") and "rope_parameters" not in overrides:
            raise ValueError(
                f"Transformers would leave out its {scaling} rotary scaling. Give the original "
                "model's rope_parameters in the engine option hf_overrides."
            )
        if (self._header.metadata["general.architecture"], of_model("block_count")) in _GEMMA_27B:
            scalar = of_model("embedding_length") // of_model("attention.head_count")
            return {"query_pre_attn_scalar": scalar} | overrides
        return overrides

    def complete(self, model: Any, overrides: dict[str, Any]) -> None:
        """Applies Llama 3's rotary factors, and refuses a model that has lost other tensors."""
        import torch

        tensors = {t.name: t for t in self._reader.tensors if t.name not in _LONG_ROPE_FACTORS}
        factors = tensors.pop(_ROPE_FACTORS, None)
        if factors is not None and "rope_parameters" not in overrides:
            for name, frequencies in model.named_buffers():
                if name.endswith("inv_freq"):
                    frequencies.div_(torch.tensor(factors.data).to(frequencies))
        unused = sum(t.n_elements for t in tensors.values()) - model.num_parameters()
        # Layers that draft further tokens play no part in scoring.
        if unused > 0 and not self._header.of_model("nextn_predict_layers"):
            raise ValueError(f"Transformers cannot load {unused:,} of its weights.")

    @functools.cached_property
    def _header(self) -> Header:
        with self._parts[0].open("rb") as file:
            return read_header(file)

    @functools.cached_property
    def _reader(self) -> Any:
        import gguf

        first, *others = map(gguf.GGUFReader, self._parts)
        first.tensors += [tensor for other in others for tensor in other.tensors]
        return first
