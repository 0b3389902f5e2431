"""Feeds windows of about the same length to a torch module together, and tests such a module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import agree, sent_to

_MASKED_BELOW_PEAK = 500

Batch = list[int]
"""Holds the indices of the sequences that are fed together, the longest first."""
MapBatches = Callable[[Callable[[Batch], Tensor], list[Batch]], Iterable[Tensor]]
"""Works like `map`, and may divide the batches among ranks."""


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Avoids cuDNN's attention, which plans anew for each shape, and so for most batches."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@dataclass(frozen=True)
class Batcher:
    tokens: int
    device: torch.device
    pads: bool = True
    """Is false for a model whose scores depend on the length of the batch."""
    map_batches: MapBatches = map

    def rows(
        self, windows: Sequence[Window], compute: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Returns a row for each target, in the windows' order.

        `compute` gets a batch's ids, the places before its targets, and the targets. A place is
        an index into the flattened batch.
        """

        def run(batch: Batch) -> Tensor:
            return compute(*self._padded([windows[index] for index in batch]))

        batches = list(self.batches([len(window.ids) for window in windows]))
        rows: dict[int, Tensor] = {}
        for batch, computed in zip(batches, self.run_all(run, batches), strict=True):
            counts = [np.count_nonzero(windows[index].targets) for index in batch]
            rows.update(zip(batch, computed.split(counts), strict=True))
        return torch.cat([rows[index] for index in range(len(windows))])

    @without_cudnn_attention()
    def run_all(self, run: Callable[[Batch], Tensor], batches: list[Batch]) -> list[Tensor]:
        return list(self.map_batches(run, batches))

    def batches(self, lengths: list[int]) -> Iterator[Batch]:
        shortest_share = 0.8 if self.pads else 1
        batch: Batch = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if batch:
                longest = lengths[batch[0]]
                is_full = longest * (len(batch) + 1) > self.tokens
                if is_full or lengths[index] < shortest_share * longest:
                    yield batch
                    batch = []
            batch.append(index)
        if batch:
            yield batch

    def _padded(self, windows: list[Window]) -> list[Tensor]:
        # The padding is on the right, where a causal model needs no mask to ignore it.
        ids = np.zeros((len(windows), len(windows[0].ids)), np.int64)
        is_target = np.zeros(ids.shape, bool)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)] = window.ids
            is_target[row, : len(window.ids)] = window.targets
        fed = ids[:, :-1]
        places = np.flatnonzero(is_target[:, 1:])
        return [sent_to(self.device, array) for array in (fed, places, ids[is_target])]


def sample_of(vocabulary: int, length: int) -> Tensor:
    """Draws two rows of tokens that are equal up to the middle, and differ there."""
    ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
    half = length // 2
    ids[1, :half] = ids[0, :half]
    ids[1, half] = (ids[0, half] + 1) % vocabulary
    return ids


def check_causal(logits_of_sample: Tensor, dtype: torch.dtype) -> None:
    """Refuses a model that sees the answer, whose low perplexity would mean nothing."""
    half = logits_of_sample.shape[1] // 2
    first, second = logits_of_sample[:, :half]
    can_tell = half > 0 and first.amax(-1).isfinite().all()
    if can_tell and not predict_alike(first, second, dtype):
        raise ValueError("its predictions depend on later tokens. Give a causal model.")


def predict_alike(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Compares logits, without those that both have masked: their size would drown the rest."""
    both = torch.stack([first, second]).float()
    floor = both.amax(-1, keepdim=True) - _MASKED_BELOW_PEAK
    is_unmasked = (both > floor).any(0)
    found, expected = both.maximum(floor)[:, is_unmasked]
    return agree(found, expected, dtype)
