"""Saves a trainer's weights in Transformers' format, so that either engine can load them."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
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
    without_progress_bars,
)
from ray_eval.engines.torch.unpickling import Unpickler, load_saved

# What compiling, DDP, FSDP and activation checkpointing put into a name, at any depth.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_\w+_module|module)\.")
_OF_TRAINERS = re.compile(
    r"optim|(lr_|grad_)?(scheduler|scaler)|train|data|rng|\w*(step|epoch|loss)", re.I
)

Read = Callable[[Collection[str]], dict[str, Tensor]]
"""Gives the tensors of those names."""


@torch.no_grad()
@without_progress_bars()
def save_restored(base: EngineSpec, files: list[Path], key: str | None, target: Path) -> None:
    """`key` says where the weights are, if the files hold several sets of them."""
    trust = {"trust_remote_code": base.trust_remote_code}
    source = {"pretrained_model_name_or_path": base.model, "revision": base.revision} | trust
    config = config_with(source, base.options.get("hf_overrides", {}))
    with torch.device("meta"):
        outline = class_for(config).from_config(config, **trust)
    expected = outline.state_dict(keep_vars=True)

    is_distributed = any(file.name == ".metadata" for file in files)
    names, read = _distributed(files[0].parent) if is_distributed else _in_files(files)
    chosen = _chosen(names, expected.keys(), key)
    weights = {chosen[name]: tensor for name, tensor in read(chosen).items()}
    _check_fit(weights, expected)
    dtypes = {one.dtype for name, one in weights.items() if name in expected and one.ndim > 1}
    is_narrow = dtypes in ({torch.bfloat16}, {torch.float16})
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        state_dict=weights,
        dtype=dtypes.pop() if is_narrow else torch.float32,
        output_loading_info=True,
    )
    check_loaded(report["missing_keys"], report["unexpected_keys"], config, base)
    model.save_pretrained(target)


class _Reader(FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        """torch's own would run any code in that file."""
        with Path(self.path, ".metadata").open("rb") as file:
            return Unpickler(file).load()


def _distributed(folder: Path) -> tuple[list[str], Read]:
    listed = _Reader(folder).read_metadata()
    entries = getattr(listed, "state_dict_metadata", {}).items()
    tensors = {name: one for name, one in entries if isinstance(one, TensorStorageMetadata)}

    def read(names: Collection[str]) -> dict[str, Tensor]:
        for place in (place for at, place in listed.storage_data.items() if at.fqn in names):
            file = folder / place.relative_path
            if not file.exists() or file.stat().st_size < place.offset + place.length:
                raise ValueError(f"{file.name} is missing or truncated. Copy it again.")
        for name in names:  # torch would leave the rest of it as it found it
            if (
                sum(chunk.sizes.numel() for chunk in tensors[name].chunks)
                != tensors[name].size.numel()
            ):
                raise ValueError(f"it holds only a part of {name}. Save it from every rank.")
        empty = {n: torch.empty(tensors[n].size, dtype=tensors[n].properties.dtype) for n in names}
        try:
            with warnings.catch_warnings(action="ignore"):  # that this is one process
                load(empty, storage_reader=_Reader(folder), no_dist=True)
        except CheckpointException as error:  # which is no Exception
            raise ValueError(f"torch cannot read it ({error.failures[0][0]!r}).") from None
        return empty

    return list(tensors), read


def _in_files(files: list[Path]) -> tuple[list[str], Read]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        is_safe = file.suffix == ".safetensors"
        own = dict(_flat(safetensors.torch.load_file(file) if is_safe else load_saved(file)))
        for name in own.keys() & tensors.keys():
            raise ValueError(f"{file.name} and another file both hold {name}. Name one file.")
        tensors |= own
    return list(tensors), lambda names: {name: tensors[name] for name in names}


def _flat(held: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in held.items() if isinstance(held, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flat(value, f"{prefix}{key}.")


def _chosen(names: list[str], expected: Collection[str], key: str | None) -> dict[str, str]:
    """The model's name for each saved tensor that lies among its weights."""
    if not names:
        raise ValueError("it holds no dict of whole tensors. Save the model's state_dict().")
    start, own = f"{key}." if key else "", {_WRAPPERS.sub("", name): name for name in expected}
    splits = {name: _split(name, len(start), own) for name in names if name.startswith(start)}
    if not splits:
        tops = dict.fromkeys(name.partition(".")[0] for name in names)
        raise ValueError(f"it has no state_key {key!r}. It has: {', '.join([*tops][:10])}.")
    counts = Counter(prefix for prefix, _ in filter(None, splits.values()))
    # Averaged weights may lack the buffers, and tied ones may be saved once.
    rivals = sorted(prefix for prefix, count in counts.items() if 2 * count > max(counts.values()))
    prefix, chosen = next(iter(rivals), start), {}
    if len(rivals) > 1 and (key is None or prefix != start):
        raise ValueError(
            f"it holds several models, under {' and '.join(repr(one[:-1]) for one in rivals)}. "
            "Choose one with the model's 'state_key'."
        )
    for name, split in splits.items():
        if split and split[0] == prefix:
            chosen[name] = split[1]
        elif not split and name.startswith(prefix) and not _OF_TRAINERS.match(name, len(prefix)):
            # Transformers renames it, or else reports that it has no place.
            chosen[name] = _WRAPPERS.sub("", name.removeprefix(prefix))
    for name in (name for name, count in Counter(chosen.values()).items() if count > 1):
        raise ValueError(f"it holds {name} twice. Choose a model with the model's 'state_key'.")
    return chosen


def _split(name: str, start: int, own: Mapping[str, str]) -> tuple[str, str] | None:
    """The shortest prefix that leaves one of the model's names, and that name."""
    for at in (at for at in range(start, len(name)) if at == start or name[at - 1] == "."):
        if found := own.get(_WRAPPERS.sub("", name[at:])):
            return name[:at], found
    return None


def _check_fit(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    first_names: dict[int, str] = {}
    for name in (name for name in expected if name in weights):
        if weights[name].shape != expected[name].shape:
            raise ValueError(
                f"its {name} is {tuple(weights[name].shape)}, and the base's is "
                f"{tuple(expected[name].shape)}. Name another base, or fix its config with "
                "hf_overrides."
            )
        twin = first_names.setdefault(id(expected[name]), name)
        if twin != name and not torch.equal(weights[name], weights[twin]):
            raise ValueError(
                f"its {name} and {twin} differ, and the base ties them. Set tie_word_embeddings "
                "to false in hf_overrides."
            )
