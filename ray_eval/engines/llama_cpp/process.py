"""Starts llama.cpp in a process of its own, and shares memory with it for the logits."""

import mmap
import os
import pkgutil
import tempfile
from contextlib import closing
from functools import partial
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_eval.core.child import Child
from ray_eval.core.errors import EvaluationError, summarize
from ray_eval.engines.base import EngineSpec


class Feed(NamedTuple):
    ids: NDArray[np.int64]
    places: NDArray[np.int64]
    """The positions whose logits are wanted."""
    shared: int
    """Counts the leading ids that the feed before it has too."""


class Layout(NamedTuple):
    """The shared memory has rows of logits, and then as many rows of hidden states."""

    rows: int
    vocabulary: int
    width: int

    def mapped(self, file: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        size = 4 * self.rows * (self.vocabulary + self.width)
        os.ftruncate(file, size)
        values = np.frombuffer(mmap.mmap(file, size), np.float32)
        logits, states = np.split(values, [self.rows * self.vocabulary])
        return logits.reshape(self.rows, -1), states.reshape(self.rows, -1)


def shared_file() -> IO[bytes]:
    """Returns an empty file, in memory if the system can. A container's /dev/shm is too small."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("logits"), "r+b")
    return tempfile.TemporaryFile()


def start_decoder(spec: EngineSpec, shared: int) -> Child:
    return Child("llama.cpp", partial(_create, "decoder:Decoder", spec, shared), [shared])


def obstacle(spec: EngineSpec) -> str:
    """Says why the installed build cannot run this kind of model with these options."""
    try:
        probe = Child("llama.cpp", partial(_create, "build:Probe"))
    except Exception as error:  # a library that was built for another machine fails in any way
        return f"llama.cpp does not start here ({summarize(error)})"
    with closing(probe):
        settings = str(probe.call("obstacle_to_settings", spec))
        try:
            return settings or str(probe.call("obstacle_to_architecture", spec.model))
        except EvaluationError:  # the answer serves every file of this kind, and this is one's own
            return ""


def _create(name: str, *arguments: object) -> object:
    """Takes the class by its name, so that only the child imports llama.cpp."""
    return pkgutil.resolve_name(f"{__package__}.{name}")(*arguments)
