"""Tells a checkpoint that a trainer is still writing from one that is whole."""

import json
from fnmatch import fnmatchcase

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, remembered
from ray_eval.models.finding import VOCABULARY
from ray_eval.models.state_dicts import METADATA, state_files
from ray_eval.spec.job import Model

_LONGEST_HEADER = 10**8  # safetensors' own limit
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NAMED_WEIGHTS = ("model", "pytorch_model", "adapter_model", "consolidated")


def what_it_lacks(model: Model) -> str | None:
    """A file that is damaged, and not just short, is left for the loader to report."""
    place = Location.parse(model.source)
    is_folder = place.is_folder()
    if model.marker:
        marker = (place if is_folder else place.parent) / model.marker.replace("{name}", place.name)
        if not marker.exists():
            return f"{marker.name} is absent"
    sizes = place.files() if is_folder else {place.name: place.size() or 0}
    lacks_tokenizer = None
    is_ours = is_folder and not (model.factory or model.convert)
    if is_ours and (names := state_files(model, sizes)):
        if names[0].endswith(".distcp") and METADATA not in names:
            return f"{METADATA} is absent"
        if any("-of-" in name for name in names) and (absent := _absent_shard(place, sizes)):
            return f"{absent} is absent or empty"
        sizes = {name: sizes[name] for name in names}
    elif is_ours:
        # Once the marker is there, no tokenizer will come.
        if not (model.tokenizer or model.marker) and (absent := _absent_tokenizer(place, sizes)):
            lacks_tokenizer = f"{absent} is absent or truncated"
        sizes = {
            n: size for n, size in sizes.items() if n.startswith(_NAMED_WEIGHTS) or "json" in n
        }
        if absent := _absent(place, sizes):
            return f"{absent} is absent or empty"
    folder = place if is_folder else place.parent
    files = [folder / name for name in sizes if name.endswith(_WEIGHTS)]

    def look() -> str:
        return next((f"{file.name} is truncated" for file in files if _is_short(file)), "")

    key = [[file.name for file in files], checksums(files)]
    return remembered("short-files", key, look) or lacks_tokenizer


def _absent_tokenizer(folder: Location, sizes: dict[str, int]) -> str | None:
    """Trainers write it after the weights. An adapter may take its base's."""
    has_vocabulary = any(fnmatchcase(name, pattern) for name in sizes for pattern in VOCABULARY)
    if not (has_vocabulary or "adapter_config.json" in sizes):
        return "its tokenizer"
    for name in sorted(sizes.keys() & {"tokenizer.json", "tokenizer_config.json", "vocab.json"}):
        with (folder / name).open() as file:
            end = file.read_at(min(sizes[name], 16), max(sizes[name] - 16, 0))
        if not end.rstrip().endswith(b"}"):
            return name
    return None


def _absent(folder: Location, sizes: dict[str, int]) -> str | None:
    if not (sizes.get("config.json") or sizes.get("adapter_config.json")):
        return "config.json"
    return _absent_shard(folder, sizes)


def _absent_shard(folder: Location, sizes: dict[str, int]) -> str | None:
    weights = [name for name in sizes if name.endswith(_WEIGHTS)]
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


def _is_short(file: Location) -> bool:
    with file.open() as opened:
        size, head = opened.size(), opened.read(9)
        if size < 9:
            return True
        if head.startswith(b"PK\3\4"):  # torch.save writes a zip, whose directory comes last
            return b"PK\5\6" not in opened.read_at(min(size, 1024), max(size - 1024, 0))
        length = int.from_bytes(head[:8], "little")
        if head[8:] != b"{" or length > _LONGEST_HEADER:
            return False
        if size < 8 + length:
            return True
        try:
            header = json.loads(opened.read_at(length, 8))
            ends = (one["data_offsets"][1] for one in header.values() if "data_offsets" in one)
            return bool(size < 8 + length + max(ends, default=0))
        except (ValueError, TypeError, LookupError):
            return False
