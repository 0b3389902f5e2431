"""Tells what a PEFT adapter does to its base's embeddings, from its config and its shapes."""

import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any

from ray_eval.core.errors import BrokenModel, summarize
from ray_eval.models.file_names import ADAPTER_WEIGHTS
from ray_eval.models.locating import find_file
from ray_eval.models.sources import Files

Shapes = dict[str, list[int]]

# The embeddings or the head, and then a matrix of theirs that has a row or column for each token.
_BY_TOKEN = re.compile(
    r"\.(embed_(tokens|in|out)|(word_|tok_)?embeddings?|wte|lm_head|output(_layer)?)"
    r"(\.token_adapter)?(\.base_layer|\.original_module|\.lora_B)?\.(weight|lora_embedding_A)$"
)
_LONGEST_HEADER = 10**8


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    shapes: Shapes

    def vocabulary(self, of_base: int) -> int:
        """Returns how many embeddings the model had in training. PEFT does not record that."""
        for name, shape in self.shapes.items():
            if _BY_TOKEN.search(name):
                return shape[1] if name.endswith("lora_embedding_A") else shape[0]
        trained = self.config.get("trainable_token_indices") or []
        by_layer = trained.values() if isinstance(trained, dict) else [trained]
        return max([of_base, *(token + 1 for tokens in by_layer for token in tokens)])

    def depends_on_tying(self, vocabulary: int) -> bool:
        """Tells whether what it does to the embeddings could reach a tied head, or the reverse."""
        if self.config.get("trainable_token_indices"):
            return True
        by_token = [name for name, shape in self.shapes.items() if vocabulary in shape]
        if self.config.get("ensure_weight_tying"):
            return bool(by_token)
        # A module to save is a copy, which is tied to nothing.
        copies = tuple(f"{module}.weight" for module in self.config.get("modules_to_save") or [])
        return not all(name.endswith(copies) for name in by_token)


def read_shapes(files: Files) -> Shapes:
    """Reads the shapes of an adapter's weights, without torch."""
    for name in ADAPTER_WEIGHTS:
        file = find_file(files, name)
        if not file:
            continue
        read = _in_safetensors if name.endswith(".safetensors") else _in_pickle
        with io.BufferedReader(file.open()) as opened:
            try:
                return read(opened)
            except Exception as error:  # a damaged pickle fails in many ways
                raise BrokenModel(
                    f"{file} cannot be read ({summarize(error)}). Save or copy it again."
                ) from None
    raise BrokenModel(f"{files} has no {ADAPTER_WEIGHTS[0]}. Give an adapter as PEFT saves it.")


def _in_safetensors(file: IO[bytes]) -> Shapes:
    length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
    header = json.loads(file.read(length).decode())
    return {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}


def _in_pickle(file: IO[bytes]) -> Shapes:
    with zipfile.ZipFile(file) as archive:
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return dict(_ShapeUnpickler(archive.open(index)).load())


class _ShapeUnpickler(pickle.Unpickler):
    """Makes a shape of each tensor that `torch.save` wrote, and runs nothing that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "OrderedDict":
            return OrderedDict
        # A tensor is rebuilt from its storage, an offset and its shape, a parameter from a tensor.
        return lambda *parts: parts[0] if "parameter" in name else list(parts[2])

    def persistent_load(self, storage: Any) -> None:
        return None
