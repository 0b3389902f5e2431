"""Any Transformers causal model, on a CPU or a GPU."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, NoHead, Scores, T, Window, by_window
from ray_eval.engines.batches import Batcher, check_causal, sample_of
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, agree, reduce_whole, target_logprobs
from ray_eval.engines.prefixes import Branch, as_given, in_order, in_trees, shares_rightly
from ray_eval.engines.torch import trees
from ray_eval.engines.torch.loading import load_model
from ray_eval.engines.torch.model import (
    final_states,
    find_last_mlp,
    logits,
    separate_head,
    widen_head,
)
from ray_eval.spec import engine_options

_BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
_ROWS_AT_ONCE = 256  # of the ordinary forward pass's logits, when copied to float32


class TorchEngine:
    can_swap = True

    def __init__(self, spec: EngineSpec) -> None:
        self._load(spec)

    def swap(self, spec: EngineSpec) -> None:
        """Only the process is kept, so any architecture will do."""
        self.close()
        gc.collect()
        torch.cuda.empty_cache()
        self._load(spec)

    def close(self) -> None:
        vars(self).clear()

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        # Fetched once at the end, so that a GPU does not wait between batches.
        logprobs = self.reduce_logits(windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        short = [window for window in windows if len(window.ids) <= self._longest_row]
        long = [window for window in windows if len(window.ids) > self._longest_row]
        of_short = iter(self._in_trees(short) if short else ())
        of_long = iter(self.score(long) if long else ())
        return [next(of_long if len(w.ids) > self._longest_row else of_short) for w in windows]

    @torch.inference_mode()
    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._batcher.rows(windows, partial(self._reduced, reducer))

    @torch.inference_mode()
    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        if not self._head:
            raise NoHead
        return [work(self._head, self._batcher.rows(windows, self._states))]

    @torch.inference_mode()
    def _in_trees(self, windows: Sequence[Window]) -> list[Scores]:
        assert self._head
        grouped = list(in_trees(in_order(windows), trees.usual_length, self._longest_row))
        rows, branches, logprobs = list(map(trees.row_of, grouped)), list[Branch](), []
        for batch in self._batcher.batches([len(row.ids) for row in rows]):
            where = self._batcher.device, self._model.dtype
            ids, places, targets, more = trees.inputs_of([rows[n] for n in batch], *where)
            states = final_states(self._model, ids, places, self._last_mlp, **more)
            logprobs.append(self._head.reduce(states, targets.to(states.device), target_logprobs))
            branches += (branch for n in batch for branch in grouped[n])
        return as_given(branches, torch.cat(logprobs).cpu().numpy())

    def _try_sharing(self, spec: EngineSpec) -> None:
        config = self._model.config.get_text_config()
        self._longest_row = trees.longest_row(config, spec.longest_window)
        shape = (
            config.vocab_size,
            (size := min(self._longest_row // 4, 24)),
            size,
            self._model.dtype,
        )
        # A model that takes no such mask fails with errors of many types.
        with suppress(Exception):
            if size > 1 and shares_rightly(self._in_trees, self.score, *shape):
                self.fast_paths.append("shared prefixes")
                return
        self._longest_row = 0

    def _states(self, fed: Tensor, places: Tensor, _: Tensor) -> Tensor:
        self._forget_length(fed)
        return final_states(self._model, fed, places, self._last_mlp)

    def _forget_length(self, fed: Tensor) -> None:
        """Transformers keeps its longest batch's dynamic scaling, until it meets a short one."""
        if self._is_dynamic:
            logits(self._model, fed[:1, :1])

    def _reduced(self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        if self._head:
            states = self._states(fed, places, targets)
            return self._head.reduce(states, targets.to(states.device), reducer)
        self._forget_length(fed)
        rows = logits(self._model, fed)[0]
        pieces = zip(places.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([reduce_whole(rows[p], t, reducer) for p, t in pieces])

    def _load(self, spec: EngineSpec, pack: bool = True) -> None:
        """Takes each fast path that gives what the ordinary forward pass gives on a sample."""
        cpu.set_up(spec.threads)
        self._model = load_model(spec)
        config, device = self._model.config.get_text_config(), self._model.device
        self._batcher = Batcher(spec.batch_tokens(_BATCH_TOKENS[spec.device]), device)
        # These scalings go by the length of the batch, so padding would change a window's scores.
        rope = str(getattr(config, "rope_parameters", ""))
        self._is_dynamic = "'dynamic'" in rope and (
            spec.longest_window - 1 > config.max_position_embeddings
        )
        if "longrope" in rope or self._is_dynamic:
            self._batcher = replace(self._batcher, shortest=1)
        self.hardware = describe_hardware(
            spec.device, torch.get_num_threads(), engine_options.width(spec.options)
        )
        self._last_mlp: nn.Module | None = None
        self.fast_paths, self._longest_row = list[str](), 0

        with torch.inference_mode():
            sample = sample_of(config.vocab_size, min(spec.longest_window - 1, 16)).to(device)
            check_causal(logits(self._model, sample), self._model.dtype)
            self._head = separate_head(self._model, sample)
            self.method = "tiled head" if self._head else "ordinary forward pass"
            if not self._head:
                self._batcher = replace(self._batcher, tokens=1)  # whole logits, so one at a time
                if self._model.dtype != torch.float32:
                    widen_head(self._model)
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
        elif spec.shares_prefixes and self._batcher.shortest < 1:
            self._try_sharing(spec)
