"""Tells a checkpoint that a trainer is still writing from one that is whole."""

import json

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, remembered
from ray_eval.models import file_names
from ray_eval.models.file_names import ADAPTER_CONFIG, METADATA, TENSOR_ENDINGS
from ray_eval.spec.job import Model

_LONGEST_HEADER = 10**8  # safetensors' own limit
_WEIGHT_PREFIXES = ("model", "pytorch_model", "adapter_model", "consolidated")
_TOKENIZER_JSON = {"tokenizer.json", "tokenizer_config.json", "vocab.json"}

Sizes = dict[str, int]


def why_unfinished(model: Model) -> str | None:
    """Returns None for a whole checkpoint. Damage other than truncation is left to the loader."""
    marker = marker_of(model)
    if marker and not marker.exists():
        return f"{marker.name} is absent"
    place = Location.parse(model.source)
    if not place.is_folder():
        return _truncated_weights(place.parent, [place.name])
    sizes = place.files()
    if model.factory or model.convert:
        return _truncated_weights(place, list(sizes))
    names = file_names.state_files(model, sizes)
    if names:
        return _unfinished_state_dict(place, sizes, names)
    return _unfinished_model(model, place, sizes)


def marker_of(model: Model) -> Location | None:
    if not model.marker:
        return None
    place = Location.parse(model.source)
    folder = place if place.is_folder() else place.parent
    return folder / model.marker.replace("{name}", place.name)


def _unfinished_state_dict(folder: Location, sizes: Sizes, names: list[str]) -> str | None:
    if file_names.lacks_metadata(names):
        return f"{METADATA} is absent"
    is_sharded = any("-of-" in name for name in names)
    absent = _absent_shard(folder, sizes) if is_sharded else None
    return f"{absent} is absent or empty" if absent else _truncated_weights(folder, names)


def _unfinished_model(model: Model, folder: Location, sizes: Sizes) -> str | None:
    if not (sizes.get("config.json") or sizes.get(ADAPTER_CONFIG)):
        return "config.json is absent or empty"
    model_sizes = {
        name: size
        for name, size in sizes.items()
        if name.startswith(_WEIGHT_PREFIXES) or "json" in name
    }
    absent = _absent_shard(folder, model_sizes)
    if absent:
        return f"{absent} is absent or empty"
    truncated = _truncated_weights(folder, list(model_sizes))
    # Trainers write the tokenizer after the weights, but none comes after the marker.
    if truncated or model.tokenizer or model.marker:
        return truncated
    absent = _absent_tokenizer(folder, sizes)
    return f"{absent} is absent or truncated" if absent else None


def _absent_tokenizer(folder: Location, sizes: Sizes) -> str | None:
    has_vocabulary = any(file_names.matches(name, file_names.VOCABULARY) for name in sizes)
    if not has_vocabulary and ADAPTER_CONFIG not in sizes:  # an adapter may take its base's
        return "its tokenizer"
    for name in sorted(sizes.keys() & _TOKENIZER_JSON):
        with (folder / name).open() as file:
            end = file.read_at(min(sizes[name], 16), max(sizes[name] - 16, 0))
        if not end.rstrip().endswith(b"}"):
            return name
    return None


def _absent_shard(folder: Location, sizes: Sizes) -> str | None:
    weights = [name for name in sizes if name.endswith(TENSOR_ENDINGS)]
    # Of weights in two forms, loaders take safetensors.
    form = ".safetensors" if any(".safetensors" in name for name in sizes) else ".bin"
    indexes = [name for name in sizes if name.endswith(f"{form}.index.json")]
    if not indexes and all("-of-" in name for name in weights):
        return "the index of its weights" if weights else "model.safetensors"
    for index in indexes:
        try:
            listed = set(json.loads((folder / index).read())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"the end of {index}"
        for name in sorted(listed - sizes.keys()):
            if not (folder / name).size():
                return str(name)
    return None


def _truncated_weights(folder: Location, names: list[str]) -> str | None:
    files = [folder / name for name in names if name.endswith(TENSOR_ENDINGS)]

    def check() -> str:
        for file in files:
            if _is_short(file):
                return f"{file.name} is truncated"
        return ""

    key = [[file.name for file in files], checksums(files)]
    if not remembered("short-files", key, check):
        return None
    # A wait never rests on memory, since files can change between their hash and their check.
    return check() or None


def _is_short(file: Location) -> bool:
    with file.open() as opened:
        size = opened.size()
        if size < 9:
            return True
        start = opened.read(9)
        if start.startswith(b"PK\3\4"):  # torch.save writes a zip, whose directory comes last
            return b"PK\5\6" not in opened.read_at(min(size, 1024), max(size - 1024, 0))

        # A safetensors file has the length of its JSON header, that header, and then the data.
        header_length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or header_length > _LONGEST_HEADER:
            return False
        data_start = 8 + header_length
        if size < data_start:
            return True
        try:
            header = json.loads(opened.read_at(header_length, 8))
            ends = [one["data_offsets"][1] for one in header.values() if "data_offsets" in one]
            return bool(size < data_start + max(ends, default=0))
        except (ValueError, TypeError, LookupError):
            return False
