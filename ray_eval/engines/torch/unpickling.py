"""Reads the pickles in a trainer's checkpoint without running what they name."""

import pickle
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, Self

import torch
from torch.distributed.checkpoint import metadata

from ray_eval.engines import torch_private

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_HARMLESS = {
    **torch_private.pickled_names(),
    **{(metadata.__name__, name): getattr(metadata, name) for name in metadata.__all__},
    **{("torch", name): dtype for name, dtype in _DTYPES.items()},
    ("torch", "Size"): torch.Size,
    ("collections", "OrderedDict"): OrderedDict,
}


class _Inert(dict[Any, Any]):
    """Stands in for any other class or function, such as those of a trainer's settings."""

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    __hash__ = object.__hash__  # type: ignore[assignment]
    __setstate__ = append = extend = add = __call__


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each gets a class of its own, since a pickle can set attributes on what it is given.
        return _HARMLESS.get((module, name)) or type("Inert", (_Inert,), {})


def load_saved(file: Path) -> Any:
    """Loads what `torch.save` wrote. Tensors are mapped, so an optimizer's are never read."""
    if not zipfile.is_zipfile(file):  # the format before torch 1.6, or one that is truncated
        return torch.load(file, "cpu", weights_only=True)
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise ValueError("it is TorchScript, which is code. Save the model's state_dict().")
    # `weights_only` would refuse a whole checkpoint for one object among its settings.
    return torch.load(file, "cpu", sys.modules[__name__], weights_only=False, mmap=True)
