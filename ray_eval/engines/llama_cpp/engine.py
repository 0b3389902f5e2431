"""Has llama.cpp compute the logits, and reduces them with torch, a block of rows at a time."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ray_eval.engines import cpu
from ray_eval.engines.base import Block, EngineSpec, Scores, Window, by_window
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, reduce_tiled, sent_to, target_logprobs
from ray_eval.engines.llama_cpp.file_head import FileHead, Reading
from ray_eval.engines.llama_cpp.process import Feed, shared_file, start_decoder
from ray_eval.engines.parameters import count_in_gguf
from ray_eval.engines.prefixes import Branch, as_given, in_order

_SAMPLE_TOKENS = 32


class LlamaCppEngine:
    can_swap = True

    def __init__(self, spec: EngineSpec) -> None:
        self._load(spec)

    def swap(self, spec: EngineSpec) -> None:
        """Starts llama.cpp afresh. This process has torch imported already."""
        self.close()
        self._load(spec)

    def close(self) -> None:
        self._decoder.close()
        self._logits = self._states = torch.empty(0)  # which frees the shared memory

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        logprobs = self.reduce_logits(windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        branches = in_order(windows)
        return as_given(branches, self._reduced(branches, target_logprobs).cpu().numpy())

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._reduced(_apart(windows), reducer)

    def blocks(self, windows: Sequence[Window], with_states: bool = False) -> Iterator[Block]:
        reading = self._checked_reading() if with_states else None
        for targets, logits, states in self._blocks(_apart(windows), with_states):
            if reading and states is not None:
                states = reading.states(states)
            yield Block(targets, logits, states)

    def head(self) -> Head:
        return self._file_head.head(self._checked_reading())

    def _load(self, spec: EngineSpec) -> None:
        cpu.set_up(spec.threads)
        file_head = FileHead(spec.model)
        with shared_file() as shared:
            self._decoder = start_decoder(spec, shared.fileno())
            layout, self.method = self._decoder.call("describe")
            self._logits, self._states = map(torch.from_numpy, layout.mapped(shared.fileno()))
        logging.getLogger(__name__).warning(self._decoder.log())  # which --verbose shows
        self.hardware = describe_hardware(spec.device, spec.threads)
        self.parameters = count_in_gguf(spec.model)
        self._device = torch.device("cuda" if spec.device == "gpu" else "cpu")
        self._longest_window = spec.longest_window
        self._file_head = file_head
        self._reading: Reading | None = None

    def _reduced(self, branches: list[Branch], reducer: Reducer) -> Tensor:
        blocks = self._blocks(branches, with_states=False)
        return torch.cat([reduce_tiled(block.logits, block.targets, reducer) for block in blocks])

    def _blocks(self, branches: list[Branch], with_states: bool) -> Iterator[Block]:
        feeds = [Feed(branch.fed, branch.places, branch.shared) for branch in branches]
        self._decoder.call("begin", feeds, with_states)
        left = np.concatenate([branch.window.ids[branch.window.targets] for branch in branches])
        while len(left):
            rows = self._decoder.call("fill")
            assert 0 < rows <= len(left)
            targets, left = np.split(left, [rows])
            states = self._states[:rows].to(self._device, copy=True) if with_states else None
            logits = self._logits[:rows].to(self._device)
            yield Block(sent_to(self._device, targets), logits, states)

    def _checked_reading(self) -> Reading:
        """Waits until it is a reference, since a candidate has no use for a copy of its head."""
        if not self._reading:
            length = min(self._longest_window, _SAMPLE_TOKENS)
            ids = np.random.default_rng(0).integers(self._logits.shape[1], size=length)
            sample = _apart([Window(ids, np.arange(length) > 0)])
            _, logits, states = next(self._blocks(sample, with_states=True))
            assert states is not None
            self._reading = self._file_head.reading_that_gives(logits.cpu(), states.cpu())
        return self._reading


def _apart(windows: Sequence[Window]) -> list[Branch]:
    """Each window starts on an empty cache, so its rounding does not depend on the others."""
    return [Branch(number, window, shared=0) for number, window in enumerate(windows)]
