"""Reads GGUF files through Transformers, and makes up for what that leaves out in silence."""

import functools
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ray_eval.core.patching import replaced

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# GGUF's codes for the types of values, and for numbers their `struct` formats.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LONGEST_STRING = 2**26
_OF_THE_FILE = ("GGUF.", "split.", "general.architecture", "general.alignment")

_ROPE_FACTORS = "rope_freqs.weight"
_LONG_ROPE_FACTORS = {"rope_factors_long.weight", "rope_factors_short.weight"}
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}  # by their layers; they scale attention their own way
# Where a file does not say, llama.cpp adds BOS for these kinds of tokenizers.
_ADDING_BOS = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a model, given that of any of them."""
    split = _SPLIT_NAME.fullmatch(name)
    if not split:
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """An array is given as its length."""

    def of_model(self, key: str) -> Any:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


def read_header(file: BinaryIO) -> Header:
    """Reads the metadata, or raises ValueError.

    The `gguf` package would take seconds for this, and reads only from disks.
    """

    def number(form: str) -> Any:
        return struct.unpack(f"<{form}", file.read(struct.calcsize(form)))[0]

    def value(kind: int) -> Any:
        if kind == _STRING:
            return file.read(min(number("Q"), _LONGEST_STRING)).decode(errors="replace")
        if kind == _ARRAY:
            item_kind = number("I")
            length = number("Q")
            for _ in range(length):
                value(item_kind)
            return length
        return number(_NUMBERS[kind])

    metadata = {}
    try:
        if file.read(4) != b"GGUF" or number("I") not in (2, 3):
            raise ValueError("it does not begin as a GGUF file of version 2 or 3")
        number("Q")  # the count of tensors
        for _ in range(number("Q")):
            key = value(_STRING)
            metadata[key] = value(number("I"))
    except (struct.error, KeyError):
        raise ValueError("its header is truncated or damaged") from None
    return Header(metadata)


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
        if any(tensor.name in _LONG_ROPE_FACTORS for tensor in self._reader.tensors):
            scaling = "LongRoPE"
        if scaling not in (None, "none") and "rope_parameters" not in overrides:
            raise ValueError(
                f"Transformers would leave out its {scaling} rotary scaling. Give the original "
                "model's rope_parameters in the engine option hf_overrides."
            )
        if (header.metadata["general.architecture"], header.of_model("block_count")) in _GEMMA_27B:
            scalar = header.of_model("embedding_length") // header.of_model("attention.head_count")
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
