"""Starts llama.cpp in a process of its own, and shares memory with it for the logits."""

import mmap
import os
import tempfile
from contextlib import closing
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ray_eval.core.child import Child
from ray_eval.engines.base import EngineSpec

TITLE = "llama.cpp"


def obstacle(spec: EngineSpec) -> str:
    """Says why the installed build cannot run this kind of model with these options."""
    try:
        with closing(Child(TITLE, partial(_create, "Build"))) as build:
            return str(build.call("obstacle", spec))
    except Exception as error:  # a library that was built for another machine fails in any way
        return f"llama.cpp does not start here ({error})"


def start(spec: EngineSpec, shared: IO[bytes]) -> Child:
    """Returns a `Decoder` that has loaded the model."""
    return Child(TITLE, partial(_create, "Decoder", spec, shared.fileno()), [shared.fileno()])


def shared_file() -> IO[bytes]:
    """Returns an empty file, in memory if the system can. A container's /dev/shm is too small."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("logits"), "r+b")
    return tempfile.TemporaryFile()


def mapped(
    file: int, rows: int, vocabulary: int, width: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns the rows of logits and of hidden states that the two processes share."""
    size = 4 * rows * (vocabulary + width)
    os.ftruncate(file, size)
    logits, states = np.split(np.frombuffer(mmap.mmap(file, size), np.float32), [rows * vocabulary])
    return logits.reshape(rows, vocabulary), states.reshape(rows, width)


def _create(name: str, *arguments: object) -> Any:
    from ray_eval.engines.llama_cpp import decoder  # only the child imports llama.cpp

    return getattr(decoder, name)(*arguments)
