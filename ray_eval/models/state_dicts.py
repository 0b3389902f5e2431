"""Tells a trainer's own checkpoint by its files' names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from ray_eval.spec.job import Model

METADATA = ".metadata"
"""Which torch puts into a distributed checkpoint last."""
OF_TRAINERS = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*")
_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def is_state_dict(name: str) -> bool:
    is_other = any(fnmatchcase(name, pattern) for pattern in (*OF_TRAINERS, "adapter_*"))
    return name.endswith(_ENDINGS) and not is_other


def state_files(model: Model, names: Collection[str]) -> list[str]:
    """Those of a folder that hold its weights. None, of an adapter or an ordinary model."""
    whole = [name for name in names if is_state_dict(name)]
    shards = [name for name in names if name.endswith(".distcp")]
    if any(name.startswith("adapter_") for name in names) or (whole and not model.base):
        return []
    if shards:
        return [*shards, *[METADATA] * (METADATA in names)]
    return [name for name in whole if name.endswith(".safetensors")] or whole
