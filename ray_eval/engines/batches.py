"""Feeds windows of about one length to a torch module together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines.base import Window
from ray_eval.engines.head import agree, sent_to

_MASKED_BELOW_PEAK = 500


@dataclass(frozen=True)
class Batcher:
    tokens: int
    device: torch.device
    shortest: float = 0.8
    """As a share of the longest in a batch, which bounds the padding."""

    def rows(
        self,
        windows: Sequence[Window],
        compute: Callable[[Tensor, Tensor, Tensor], Tensor],
        share: Callable[[Callable[[list[int]], Tensor], list[list[int]]], Iterable[Tensor]] = map,
    ) -> Tensor:
        """A row for each target, in the windows' order. `share` may spread the batches out."""
        rows: dict[int, Tensor] = {}
        batches = list(self.batches([len(window.ids) for window in windows]))
        computed = share(lambda batch: compute(*self._padded([windows[n] for n in batch])), batches)
        for batch, found in zip(batches, computed, strict=True):
            counts = [np.count_nonzero(windows[index].targets) for index in batch]
            rows.update(zip(batch, found.split(counts), strict=True))
        return torch.cat([rows[index] for index in range(len(windows))])

    def batches(self, lengths: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            longest = lengths[batch[0]] if batch else 0
            is_full = longest * (len(batch) + 1) > self.tokens
            if batch and (is_full or lengths[index] < self.shortest * longest):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _padded(self, windows: list[Window]) -> Iterator[Tensor]:
        """The ids that are fed, the places before the targets, and the targets."""
        # Padded on the right, where a causal model needs no mask to ignore it.
        ids = np.zeros((len(windows), len(windows[0].ids)), np.int64)
        scored = np.zeros(ids.shape, bool)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)], scored[row, : len(window.ids)] = window
        arrays = ids[:, :-1], np.flatnonzero(scored[:, 1:]), ids[scored]
        return (sent_to(self.device, array) for array in arrays)


def sample_of(vocabulary: int, length: int) -> Tensor:
    """Two rows of tokens that differ only in their second halves, and there at once."""
    ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
    half = length // 2
    ids[1, :half], ids[1, half] = ids[0, :half], (ids[0, half] + 1) % vocabulary
    return ids


def check_causal(logits_of_sample: Tensor, dtype: torch.dtype) -> None:
    # A model that sees the answer would get a splendid and meaningless perplexity.
    first, second = logits_of_sample[:, : logits_of_sample.shape[1] // 2]
    is_sound = first.numel() and first.amax(-1).isfinite().all()
    if is_sound and not predict_alike(first, second, dtype):
        raise ValueError("its predictions depend on later tokens. Give a causal model.")


def predict_alike(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Logits that both have masked are left out, or their size would drown any difference."""
    both = torch.stack([first, second]).float()
    floor = both.amax(-1, keepdim=True) - _MASKED_BELOW_PEAK
    found, expected = both.maximum(floor)[:, (both > floor).any(0)]
    return agree(found, expected, dtype)
