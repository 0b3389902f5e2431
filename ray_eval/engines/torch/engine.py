"""Runs any Transformers causal model, on a CPU or a GPU."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, NoHead, Scores, T, Window, by_window
from ray_eval.engines.batches import Batcher, check_causal, sample_of, without_cudnn_attention
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, agree, reduce_at, target_logprobs
from ray_eval.engines.torch.counting import count_parameters
from ray_eval.engines.torch.loading import load_model
from ray_eval.engines.torch.model import (
    final_states,
    find_last_mlp,
    logits,
    separate_head,
    widen_head,
)
from ray_eval.engines.torch.trees import TreeScorer, longest_row
from ray_eval.spec import engine_options

_BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
_SAMPLE_TOKENS = 16


class TorchEngine:
    can_swap = True

    def __init__(self, spec: EngineSpec) -> None:
        self._load(spec)

    def swap(self, spec: EngineSpec) -> None:
        """Keeps only the process, so any architecture will do."""
        self.close()
        gc.collect()
        torch.cuda.empty_cache()
        self._load(spec)

    def close(self) -> None:
        vars(self).clear()

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        # They are fetched once at the end, so that a GPU does not wait between batches.
        logprobs = self.reduce_logits(windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    @torch.inference_mode()
    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        return self._trees.score(windows) if self._trees else self.score(windows)

    @torch.inference_mode()
    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._batcher.rows(windows, partial(self._reduced, reducer))

    @torch.inference_mode()
    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        if not self._head:
            raise NoHead
        states = self._batcher.rows(windows, lambda fed, places, _: self._states(fed, places))
        return [work(self._head, states)]

    def _states(self, fed: Tensor, places: Tensor, **inputs: Tensor) -> Tensor:
        self._reset_dynamic_rope(fed)
        return final_states(self._model, fed, places, self._last_mlp, **inputs)

    def _reduced(
        self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor, **inputs: Tensor
    ) -> Tensor:
        if self._head:
            states = self._states(fed, places, **inputs)
            return self._head.reduce(states, targets.to(states.device), reducer)
        self._reset_dynamic_rope(fed)
        return reduce_at(logits(self._model, fed), places, targets, reducer)

    def _reset_dynamic_rope(self, fed: Tensor) -> None:
        # Transformers keeps its longest batch's dynamic scaling, until it meets a short batch.
        if self._has_dynamic_rope:
            logits(self._model, fed[:1, :1])

    @without_cudnn_attention()
    def _load(self, spec: EngineSpec, packs: bool = True) -> None:
        """Takes each fast path that gives what the ordinary forward pass gives on a sample."""
        cpu.set_up(spec.threads)
        self._model = load_model(spec)
        self.parameters = count_parameters(spec)
        self.hardware = describe_hardware(
            spec.device, torch.get_num_threads(), engine_options.width(spec.options)
        )
        self.fast_paths: list[str] = []
        self._last_mlp: nn.Module | None = None
        self._trees: TreeScorer | None = None

        config = self._model.config.get_text_config()
        length = min(spec.longest_window - 1, _SAMPLE_TOKENS)
        with torch.inference_mode():
            sample = sample_of(config.vocab_size, length).to(self._model.device)
            check_causal(logits(self._model, sample), self._model.dtype)
            self._head = separate_head(self._model, sample)
        self.method = "tiled head" if self._head else "ordinary forward pass"
        self._plan_batches(spec)
        if not self._head:
            if self._model.dtype != torch.float32:
                widen_head(self._model)
        elif not self._speed_up_layers(sample, packs and spec.device == "cpu"):
            self._load(spec, packs=False)
        elif spec.shares_prefixes:
            self._try_sharing(spec)

    def _plan_batches(self, spec: EngineSpec) -> None:
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", ""))
        self._has_dynamic_rope = (
            "'dynamic'" in rope and spec.longest_window - 1 > config.max_position_embeddings
        )
        # These scalings go by the length of the batch, so padding would change a window's scores.
        pads = not (self._has_dynamic_rope or "longrope" in rope)
        # Without a separate head all the logits are made, so windows go one at a time.
        tokens = spec.batch_tokens(_BATCH_TOKENS[spec.device]) if self._head else 1
        self._batcher = Batcher(tokens, self._model.device, pads)

    @torch.inference_mode()
    def _speed_up_layers(self, sample: Tensor, packs: bool) -> bool:
        """Returns false if packing has spoilt the model, which must then be loaded again."""
        places = torch.arange(1, sample.numel(), 2).to(sample)
        expected = final_states(self._model, sample, places, None)

        def is_unchanged(last_mlp: nn.Module | None) -> bool:
            try:
                found = final_states(self._model, sample, places, last_mlp)
            except (AttributeError, RuntimeError, TypeError, ValueError):
                return False  # for example, the model reads a packed layer's weight
            return agree(found.float(), expected.float(), found.dtype)

        if packs:
            cpu.pack_layers(self._model)
            if not is_unchanged(None):
                return False
            self.fast_paths.append("packed layers")
        last_mlp = find_last_mlp(self._model)
        if last_mlp and is_unchanged(last_mlp):
            self._last_mlp = last_mlp
            self.fast_paths.append("short last layer")
        return True

    @torch.inference_mode()
    def _try_sharing(self, spec: EngineSpec) -> None:
        config = self._model.config.get_text_config()
        trees = TreeScorer(
            compute=partial(self._reduced, target_logprobs),
            ordinary=self.score,
            batcher=self._batcher,
            dtype=self._model.dtype,
            longest_row=longest_row(config, spec.longest_window),
        )
        if trees.is_correct(config.vocab_size):
            self._trees = trees
            self.fast_paths.append("shared prefixes")
