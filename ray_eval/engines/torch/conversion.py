"""Saves a trainer's state as a Transformers model, which any engine can load."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.torch.loading import (
    check_loaded,
    class_for,
    config_with,
    load_pretrained,
    source_of,
    without_progress_bars,
)
from ray_eval.engines.torch.unpickling import Unpickler, load_saved

# What compiling, DDP, FSDP and activation checkpointing put into a name, at any depth.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_\w+_module|module)\.")
_TRAINER_STATE = re.compile(
    r"optim|(lr_|grad_)?(scheduler|scaler)|train|data|rng|\w*(step|epoch|loss)", re.I
)


@torch.no_grad()
@without_progress_bars()
def save_restored(base: EngineSpec, files: list[Path], key: str | None, target: Path) -> None:
    """Loads saved weights into the base's architecture. `key` picks one of several sets."""
    config = config_with(source_of(base), base.options.get("hf_overrides", {}))
    with torch.device("meta"):
        outline = class_for(config).from_config(config, trust_remote_code=base.trust_remote_code)
    expected = outline.state_dict(keep_vars=True)

    is_distributed = any(file.name == ".metadata" for file in files)
    saved = _DistributedCheckpoint(files[0].parent) if is_distributed else _SavedFiles(files)
    model_names = _model_names(list(saved.tensors), expected.keys(), key)
    weights = {model_names[name]: tensor for name, tensor in saved.read(model_names).items()}
    _check_fit(weights, expected)

    matrices = [weights[name] for name in weights.keys() & expected if weights[name].ndim > 1]
    dtypes = {matrix.dtype for matrix in matrices}
    is_16_bit = dtypes in ({torch.bfloat16}, {torch.float16})
    model, report = load_pretrained(
        type(outline),
        None,
        config=outline.config,
        state_dict=weights,
        dtype=dtypes.pop() if is_16_bit else torch.float32,
        output_loading_info=True,
    )
    check_loaded(report["missing_keys"], report["unexpected_keys"], config, base)
    model.save_pretrained(target)


class _SafeReader(FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        # torch's own reader would run any code in that file.
        with Path(self.path, ".metadata").open("rb") as file:
            return Unpickler(file).load()


class _DistributedCheckpoint:
    """Reads what `torch.distributed.checkpoint` wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metadata = _SafeReader(folder).read_metadata()
        entries = getattr(self._metadata, "state_dict_metadata", {})
        self.tensors = {
            name: entry
            for name, entry in entries.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        self._check_whole(names)
        tensors = {}
        for name in names:
            entry = self.tensors[name]
            tensors[name] = torch.empty(entry.size, dtype=entry.properties.dtype)
        try:
            with warnings.catch_warnings(action="ignore"):  # it warns that this is one process
                load(tensors, storage_reader=_SafeReader(self._folder), no_dist=True)
        except CheckpointException as error:  # this is a BaseException
            raise ValueError(f"torch cannot read it ({error.failures[0][0]!r}).") from None
        return tensors

    def _check_whole(self, names: Collection[str]) -> None:
        for index, stored in self._metadata.storage_data.items():
            if index.fqn in names:
                file = self._folder / stored.relative_path
                if not file.exists() or file.stat().st_size < stored.offset + stored.length:
                    raise ValueError(f"{file.name} is missing or truncated. Copy it again.")
        for name in names:  # torch would leave the rest of such a tensor uninitialized
            entry = self.tensors[name]
            if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
                raise ValueError(f"it holds only a part of {name}. Save it from every rank.")


class _SavedFiles:
    """Reads what `torch.save` or safetensors wrote."""

    def __init__(self, files: list[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        for file in files:
            is_safetensors = file.suffix == ".safetensors"
            content = safetensors.torch.load_file(file) if is_safetensors else load_saved(file)
            tensors = dict(_flattened(content))
            repeated = tensors.keys() & self.tensors.keys()
            if repeated:
                raise ValueError(
                    f"{file.name} and another file both hold {min(repeated)}. Name one file, or "
                    "if each has a rank's share, join them with the model's 'convert' key."
                )
            self.tensors |= tensors

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in names}


def _flattened(content: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if not isinstance(content, Mapping):
        return
    is_optimizer = "param_groups" in content  # as every optimizer of torch saves itself
    for key, value in content.items():
        if is_optimizer and key == "state":
            continue
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flattened(value, f"{prefix}{key}.")


def _model_names(saved: list[str], expected: Collection[str], key: str | None) -> dict[str, str]:
    """Maps the saved name of each of the model's tensors to the model's own name for it."""
    if not saved:
        raise ValueError("it holds no dict of whole tensors. Save the model's state_dict().")
    start = f"{key}." if key else ""
    unwrapped = {_WRAPPERS.sub("", name): name for name in expected}
    splits = {name: _split(name, len(start), unwrapped) for name in saved if name.startswith(start)}
    if not splits:
        top_keys = list(dict.fromkeys(name.partition(".")[0] for name in saved))
        raise ValueError(f"it has no state_key {key!r}. It has: {', '.join(top_keys[:10])}.")
    prefix = _model_prefix([split[0] for split in splits.values() if split], start)

    names = {}
    for name, split in splits.items():
        if split and split[0] == prefix:
            names[name] = split[1]
        elif not split and name.startswith(prefix) and not _TRAINER_STATE.match(name, len(prefix)):
            # Transformers renames it, or else reports that the model has no use for it.
            names[name] = _WRAPPERS.sub("", name.removeprefix(prefix))
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise ValueError(f"it holds {name} twice. Choose a model with the model's 'state_key'.")
    return names


def _split(name: str, start: int, model_names: Mapping[str, str]) -> tuple[str, str] | None:
    """Finds the shortest prefix that leaves one of the model's names, and returns both."""
    for cut in range(start, len(name)):
        if cut == start or name[cut - 1] == ".":
            rest = _WRAPPERS.sub("", name[cut:])
            if rest in model_names:
                return name[:cut], model_names[rest]
    return None


def _model_prefix(prefixes: list[str], start: str) -> str:
    """Picks the prefix under which the model lies, given the prefix of each of its tensors."""
    counts = Counter(prefixes)
    if not counts:
        return start
    # Averaged weights may lack the buffers, and tied ones may be saved once.
    most = max(counts.values())
    models = sorted(prefix for prefix, count in counts.items() if 2 * count > most)
    is_chosen = bool(start) and models[0] == start
    if len(models) > 1 and not is_chosen:
        keys = " and ".join(repr(prefix[:-1]) for prefix in models)
        raise ValueError(
            f"it holds several models, under {keys}. Choose one with the model's 'state_key'."
        )
    return models[0]


def _check_fit(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    first_names: dict[int, str] = {}  # tied weights are one tensor under several names
    for name, tensor in expected.items():
        if name not in weights:
            continue
        if weights[name].shape != tensor.shape:
            raise ValueError(
                f"its {name} is {tuple(weights[name].shape)}, and the base's is "
                f"{tuple(tensor.shape)}. Name another base, or fix its config with hf_overrides."
            )
        twin = first_names.setdefault(id(tensor), name)
        if twin != name and not torch.equal(weights[name], weights[twin]):
            raise ValueError(
                f"its {name} and {twin} differ, and the base ties them. Set tie_word_embeddings "
                "to false in hf_overrides."
            )
