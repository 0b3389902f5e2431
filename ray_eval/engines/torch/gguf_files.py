"""Reads GGUF files through Transformers, and makes up for what that leaves out in silence."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_eval.core.patching import replaced
from ray_eval.engines.gguf_header import (
    LONG_ROPE_FACTORS,
    ROPE_FACTORS,
    Header,
    parts_of,
    read_header,
)

_OF_THE_FILE = ("GGUF.", "split.", "general.architecture", "general.alignment")

_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}  # by their layers; they scale attention their own way
# Where a file does not say, llama.cpp adds BOS for these kinds of tokenizers.
_ADDING_BOS = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}


class GgufModel:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._parts = [self._path.with_name(name) for name in parts_of(self._path.name)]
        self._has_lent_reader = False

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """Yields those of `from_pretrained`. Inside the block, `gguf` reads all parts as one."""
        import gguf

        from ray_eval.engines import torch_private

        reader = self._reader

        def lend_reader(_: str) -> Any:
            self._has_lent_reader = True
            return reader

        with (
            replaced(gguf, "GGUFReader", lend_reader),
            torch_private.without_gguf_progress_bar(),
        ):
            yield {
                "pretrained_model_name_or_path": str(self._path.parent),
                "gguf_file": str(self._path),
            }

    @contextmanager
    def arguments_for_weights(self) -> Iterator[dict[str, Any]]:
        """Like `arguments`, but joins the parts on disk if Transformers would read only one.

        It has a reader of its own for some architectures, such as Qwen3.5.
        """
        from transformers import AutoConfig

        with self.arguments() as source, tempfile.TemporaryDirectory() as folder:
            if len(self._parts) > 1:
                AutoConfig.from_pretrained(**source)
                if not self._has_lent_reader:
                    source["gguf_file"] = str(_write(self._reader, Path(folder, "joined.gguf")))
            yield source

    @property
    def adds_bos(self) -> bool:
        metadata = self._header.metadata
        kinds = {metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")}
        return bool(metadata.get("tokenizer.ggml.add_bos_token", kinds & _ADDING_BOS))

    def settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Returns the overrides, with what llama.cpp knows of this model and its file omits."""
        header = self._header
        scaling = header.of_model("rope.scaling.type")
        if any(tensor.name in LONG_ROPE_FACTORS for tensor in self._reader.tensors):
            scaling = "LongRoPE"
        if scaling not in (None, "none") and "rope_parameters" not in overrides:
            raise ValueError(
                f"Transformers would leave out its {scaling} rotary scaling. Give the original "
                "model's rope_parameters in the engine option hf_overrides."
            )
        if (header.architecture, header.of_model("block_count")) in _GEMMA_27B:
            scalar = header.of_model("embedding_length") // header.of_model("attention.head_count")
            return {"query_pre_attn_scalar": scalar} | overrides
        return overrides

    def complete(self, model: Any, overrides: dict[str, Any]) -> None:
        """Applies Llama 3's rotary factors, and refuses a model that has lost other tensors."""
        import torch

        tensors = {t.name: t for t in self._reader.tensors if t.name not in LONG_ROPE_FACTORS}
        factors = tensors.pop(ROPE_FACTORS, None)
        if factors is not None and "rope_parameters" not in overrides:
            for name, frequencies in model.named_buffers():
                if name.endswith("inv_freq"):
                    frequencies.div_(torch.tensor(factors.data).to(frequencies))
        unused = sum(tensor.n_elements for tensor in tensors.values()) - model.num_parameters()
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
        for other in others:
            first.tensors += other.tensors
        return first


def _write(reader: Any, path: Path) -> Path:
    """Writes all that a reader holds into one file."""
    import gguf

    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(_OF_THE_FILE):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
