"""Finds the config that was saved with a state dict, and how it differs from its base's."""

from typing import Any

from ray_eval.models import file_names
from ray_eval.models.checkpoint import INCIDENTAL_KEYS
from ray_eval.models.locating import find_files, read_config
from ray_eval.models.sources import FolderSource

_SIGNS_OF_A_CONFIG = {"transformers_version", "architectures", "num_hidden_layers"}
_UNUSED_IN_RESTORING = (*INCIDENTAL_KEYS, "architectures", "dtype", "torch_dtype")


def find_outline(files: FolderSource) -> FolderSource | None:
    """Returns the folder in which Transformers saved the config of these weights, if it did."""
    if files.file and files.file not in file_names.WHOLE_WEIGHTS:
        return None
    for folder in files.folder, files.folder / "huggingface":  # verl uses the second
        if (folder / "config.json").size():
            outline = find_files(folder.url, patterns=())
            keys = read_config(outline).keys()
            # A trainer's settings may have that name, and a model_type too.
            is_of_model = "model_type" in keys and keys & _SIGNS_OF_A_CONFIG
            if is_of_model and isinstance(outline, FolderSource):
                return outline
    return None


def differ(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return _essentials(a) != _essentials(b)


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Returns the overrides that make one config of a model's own code into another."""
    essentials = _essentials(after).keys() - {"auto_map"}
    return {key: after[key] for key in essentials if after[key] != before.get(key)}


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essentials(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _UNUSED_IN_RESTORING
    }
