"""Copies a GGUF file's output head, so that a gate need store only the hidden states.

llama.cpp does not say how an architecture scales its logits, or how a kernel rounds the states.
So each way is tried against its logits on a sample.
"""

import itertools
import weakref
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import NoHead
from ray_eval.engines.gguf_header import StoredTensor, parts_of, read_header
from ray_eval.engines.head import Head
from ray_eval.engines.llama_cpp import head_dtype, head_tensor

_LARGEST_KLD = 1e-4  # nats; an 8-bit file is over ten times as far from its original
_BLOCK_SIZES = (None, 32, 256)
_ROWS_AT_ONCE = 2048
_MINICPM_WIDTH = 256  # it scales by this over its own width, and its files may not say so


class Reading(NamedTuple):
    """One way in which llama.cpp may apply the head."""

    dtype: torch.dtype
    scale: float
    block_size: int | None
    """Before a quantized head, its kernels round the states to 8 bits, in blocks of this size."""

    def states(self, exact: Tensor) -> Tensor:
        """Returns the states as the head gets them."""
        if not self.block_size:
            return exact.to(self.dtype)
        blocks = exact.view(len(exact), -1, self.block_size)
        step = blocks.abs().amax(2, keepdim=True) / 127
        levels = (blocks / step).nan_to_num(0).round()
        stored_step = step.half() if self.block_size == 32 else step
        return (levels * stored_step).flatten(1).to(self.dtype)


class FileHead:
    def __init__(self, path: str) -> None:
        """Keeps the files open, since a cache may delete them before the head is wanted."""
        self._files = [Path(path).with_name(name).open("rb") for name in parts_of(Path(path).name)]
        for file in self._files:
            weakref.finalize(self, file.close)

    def head(self, reading: Reading) -> Head:
        return replace(self._read()[0], scale=reading.scale)

    def reading_that_gives(self, logits: Tensor, states: Tensor) -> Reading:
        """Returns the closest reading, or raises NoHead if none gives these logits."""
        head, scales = self._read()
        if head.weight.shape != (logits.shape[1], states.shape[1]):
            raise _no_copy("the file's head does not fit the hidden states")
        expected = logits.log_softmax(1)

        def divergence(reading: Reading) -> float:
            found = replace(head, scale=reading.scale).logits(reading.states(states))
            # Half the squared difference is KLD to second order, and cannot cancel.
            squares = expected.exp() * (expected - found.log_softmax(1)) ** 2
            return float(squares.sum(1).mean().nan_to_num(np.inf)) / 2

        sizes = [size for size in _BLOCK_SIZES if states.shape[1] % (size or 1) == 0]
        readings = [Reading(head.weight.dtype, *one) for one in itertools.product(scales, sizes)]
        divergences = {reading: divergence(reading) for reading in readings}
        closest = min(readings, key=divergences.__getitem__)
        if divergences[closest] > _LARGEST_KLD:
            kld = divergences[closest]
            raise _no_copy(f"the file's head does not give llama.cpp's logits (KLD {kld:.2g})")
        return closest

    def _read(self) -> tuple[Head, list[float]]:
        """Returns the head without a scale, and the scales that it may have."""
        headers = []
        for file in self._files:
            file.seek(0)
            headers.append(read_header(file))
        tensors = {name: one for header in headers for name, one in header.tensors.items()}
        files = {
            one: file
            for header, file in zip(headers, self._files, strict=True)
            for one in header.tensors.values()
        }
        matrix = head_tensor(tensors)
        if not matrix:
            raise _no_copy("the file has no head under the usual names")
        weight = _values(files[matrix], matrix, getattr(torch, head_dtype(matrix)))
        bias = tensors.get("output.bias")
        head = Head(
            weight,
            _values(files[bias], bias, torch.float32)[0] if bias else None,
            soft_cap=headers[0].of_model("final_logit_softcapping") or None,
        )
        scale = headers[0].of_model("logit_scale") or _MINICPM_WIDTH / weight.shape[1]
        return head, [1.0, scale, 1 / scale]


def _no_copy(reason: str) -> NoHead:
    return NoHead(
        f"{reason}. Give a reference in Transformers' format, or use `run` and `compare`."
    )


def _values(file: BinaryIO, tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
    """Returns it as a matrix. It is dequantized in pieces, which takes no memory to speak of."""
    import gguf

    unknown = _no_copy(f"the gguf package cannot read the head's type, {tensor.kind}")
    if not tensor.size:
        raise unknown
    matrix = torch.empty(tensor.shape, dtype=dtype).view(-1, tensor.shape[-1])
    file.seek(tensor.offset)
    for rows in matrix.split(_ROWS_AT_ONCE):
        content = bytearray(file.read(tensor.size // len(matrix) * len(rows)))
        packed = np.frombuffer(content, np.uint8).reshape(len(rows), -1)
        try:
            values = gguf.dequantize(packed, gguf.GGMLQuantizationType(tensor.kind))
        except NotImplementedError:
            raise unknown from None
        rows.copy_(torch.from_numpy(values))
    return matrix
