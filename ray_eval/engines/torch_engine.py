"""Any Transformers causal model, on a CPU or a GPU."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ray_eval.engines import cpu, options
from ray_eval.engines.base import EngineSpec, NoHead, Scores, Window, by_window
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, agree, target_logprobs
from ray_eval.engines.torch_loading import load_model
from ray_eval.engines.torch_model import final_states, find_last_mlp, logits, separate_head

_BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
_SHORTEST_IN_BATCH = 0.8  # of the longest, which bounds the padding
_ROWS_AT_ONCE = 256  # of the ordinary forward pass's logits, when copied to float32


class TorchEngine:
    can_swap = True

    def __init__(self, spec: EngineSpec) -> None:
        self._load(spec)

    def swap(self, spec: EngineSpec) -> None:
        """Only the process is kept, so any architecture will do."""
        del self._model, self._head, self._last_mlp
        gc.collect()
        torch.cuda.empty_cache()
        self._load(spec)

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        # Fetched once at the end, so that a GPU does not wait between batches.
        logprobs = self.reduce_logits(windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    @torch.inference_mode()
    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._in_batches(windows, partial(self._reduced, reducer))

    @torch.inference_mode()
    def head_and_states(self, windows: Sequence[Window]) -> tuple[Head, Tensor]:
        if not self._head:
            raise NoHead
        return self._head, self._in_batches(windows, self._states)

    def _in_batches(
        self, windows: Sequence[Window], compute: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """A row for each target, in the windows' order."""
        rows: dict[int, Tensor] = {}
        for batch in self._batches([len(window.ids) for window in windows]):
            members = [windows[index] for index in batch]
            counts = [np.count_nonzero(window.targets) for window in members]
            rows.update(zip(batch, compute(*self._padded(members)).split(counts), strict=True))
        return torch.cat([rows[index] for index in range(len(windows))])

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            longest = lengths[batch[0]] if batch else 0
            is_full = longest * (len(batch) + 1) > self._batch_tokens
            if batch and (is_full or not self._head or lengths[index] < self._shortest * longest):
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
        return (
            torch.tensor(array).to(self._model.device, non_blocking=True)
            for array in (ids[:, :-1], np.flatnonzero(scored[:, 1:]), ids[scored])
        )

    def _states(self, fed: Tensor, places: Tensor, _: Tensor) -> Tensor:
        return final_states(self._model, fed, places, self._last_mlp)

    def _reduced(self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        if self._head:
            states = self._states(fed, places, targets)
            return self._head.reduce(states, targets.to(states.device), reducer)
        rows = logits(self._model, fed)[0]
        pieces = zip(places.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([reducer(iter([(0, rows[p].float())]), t) for p, t in pieces])

    def _load(self, spec: EngineSpec, pack: bool = True) -> None:
        """Takes each fast path that gives what the ordinary forward pass gives on a sample."""
        cpu.set_up(spec.threads)
        self._model = load_model(spec)
        self._batch_tokens = spec.batch_tokens(_BATCH_TOKENS[spec.device])
        # LongRoPE goes by the length of the batch, so padding would change a window's scores.
        rope = str(getattr(self._model.config.get_text_config(), "rope_parameters", ""))
        self._shortest = 1 if "longrope" in rope else _SHORTEST_IN_BATCH
        self.hardware = describe_hardware(spec.device, spec.threads, options.width(spec.options))
        self._last_mlp: nn.Module | None = None
        self.fast_paths = []

        with torch.inference_mode():
            sample = self._sample(min(spec.longest_window - 1, 16))
            self._check_causal(sample)
            self._head = separate_head(self._model, sample)
            self.method = "tiled head" if self._head else "ordinary forward pass"
            if not self._head:
                return
            places = torch.arange(1, sample.numel(), 2).to(sample)
            expected = final_states(self._model, sample, places, None)

            def holds(last_mlp: nn.Module | None) -> bool:
                try:
                    found = final_states(self._model, sample, places, last_mlp)
                except (AttributeError, RuntimeError, TypeError, ValueError):
                    return False  # such as a model that reaches for a layer's weight
                return agree(found.float(), expected.float(), found.dtype)

            if pack and spec.device == "cpu":
                cpu.pack_layers(self._model)
                self.fast_paths.append("packed layers")
            is_spoilt = bool(self.fast_paths) and not holds(None)
            if (last_mlp := find_last_mlp(self._model)) and holds(last_mlp):
                self._last_mlp = last_mlp
                self.fast_paths.append("short last layer")
        if is_spoilt:
            self._load(spec, pack=False)

    def _sample(self, length: int) -> Tensor:
        """Two rows of tokens that differ only in their second halves."""
        vocabulary = self._model.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
        ids[1, : length // 2] = ids[0, : length // 2]
        return ids.to(self._model.device)

    def _check_causal(self, sample: Tensor) -> None:
        # A model that sees the answer would get a splendid and meaningless perplexity.
        first, second = logits(self._model, sample)[:, : sample.shape[1] // 2].float()
        if first.numel() and first.isfinite().all() and not agree(first, second, self._model.dtype):
            raise ValueError("its predictions depend on later tokens. Give a causal model.")
