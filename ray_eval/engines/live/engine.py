"""Scores a borrowed module. It is made for one call, since the model changes between calls."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.core.errors import BadScores, BrokenModel
from ray_eval.engines.base import EngineSpec, NoHead, Scores, T, Window, by_window
from ray_eval.engines.batches import Batcher, check_causal, predict_alike, sample_of
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, agree, reduce_whole, target_logprobs
from ray_eval.engines.isolation import usual_defaults
from ray_eval.engines.live.forward import Forward, config_of
from ray_eval.engines.live.ranks import Ranks

# Small enough to fit beside an optimizer's state, and to give many ranks a batch each.
_BATCH_TOKENS = {"cpu": 1024, "gpu": 8192}
_LOGITS_AT_ONCE = 2**28
_ROWS_AT_ONCE = 256  # of whole logits, when copied to float32
_SAMPLE_TOKENS, _SAMPLE_IDS = 16, 64
_LARGE_LOGIT = 100  # at which a cap or clamp that we do not know of shows


class LiveEngine:
    can_swap = False

    def __init__(
        self, module: nn.Module, ranks: Ranks, longest: int, highest_id: int, tokens: int | None
    ) -> None:
        """`longest` is a window's length, and `tokens` a batch's."""
        self._ranks, self._predictions = ranks, hashlib.sha256()
        weights = list(module.parameters())
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
        device = weights[0].device if weights else torch.device("cpu")
        with usual_defaults():  # low ids, since the model's vocabulary is not known yet
            sample = sample_of(min(highest_id + 1, _SAMPLE_IDS), min(longest - 1, _SAMPLE_TOKENS))
        self._forward = Forward(module, sample := sample.to(device))
        logits, self._dtype = self._watch(module, sample)
        self.vocabulary, self.dtype = logits.shape[2], str(self._dtype).removeprefix("torch.")
        self._check(logits)
        self._is_tiled = self._choose_path(sample, logits)
        self.method = "live, " + ("tiled head" if self._is_tiled else "its own forward pass")

        kind = "gpu" if logits.is_cuda else "cpu"
        self.hardware = describe_hardware(kind, torch.get_num_threads(), ranks.size)
        most = _BATCH_TOKENS[kind] if self._is_tiled else _LOGITS_AT_ONCE // self.vocabulary
        # LongRoPE goes by the length of the batch, so padding would change a window's scores.
        shortest = 1 if "longrope" in str(config_of(module).get("rope_parameters")) else 0.8
        self._batcher = Batcher(tokens or min(most, _BATCH_TOKENS[kind]), device, shortest)

    @property
    def fingerprint(self) -> str:
        """Of all that it has predicted. Weights would miss its code, hooks and active adapters."""
        return self._predictions.hexdigest()[:32]

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        return by_window(windows, logprob=self.reduce_logits(windows, target_logprobs).numpy())

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        rows = self._batcher.rows(windows, partial(self._reduced, reducer), self._ranks.map).cpu()
        self._predictions.update(rows.contiguous().numpy().data)
        return rows

    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        raise NoHead

    def swap(self, spec: EngineSpec) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The module is the caller's."""

    def _reduced(self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        def reduce(head: Head, states: Tensor) -> tuple[Tensor, Tensor]:
            return head.reduce(states, targets.to(states.device), reducer), states[:0]

        if self._is_tiled:
            rows, _ = self._forward.at_head(fed, places, reduce)
            assert rows is not None
            return rows
        logits = self._forward.logits(fed).flatten(0, 1)
        pieces = (one.to(logits.device).split(_ROWS_AT_ONCE) for one in (places, targets))
        with usual_defaults():
            return torch.cat(
                [reduce_whole(logits[p], t, reducer) for p, t in zip(*pieces, strict=True)]
            )

    def _watch(self, module: nn.Module, sample: Tensor) -> tuple[Tensor, torch.dtype]:
        """The sample's logits, and the dtype of the products, which autocast or FSDP may set."""
        dtypes, is_by_position = [], []

        def of_mlp(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            shapes = [getattr(one, "shape", ())[:-1] for one in (*inputs, output)]
            is_by_position.append(shapes == [sample.shape] * 2)

        with ExitStack() as hooks:
            for layer in (part for part in module.modules() if isinstance(part, nn.Linear)):
                note = layer.register_forward_hook(lambda _, __, out: dtypes.append(_dtype_of(out)))
                hooks.enter_context(note)
            if mlp := self._forward.last_mlp:
                hooks.enter_context(mlp.register_forward_hook(of_mlp))
            logits = self._forward.logits(sample)
        if is_by_position != [True]:
            self._forward.last_mlp = None
        return logits, min(filter(None, [*dtypes, logits.dtype]), key=lambda one: one.itemsize)

    def _check(self, logits: Tensor) -> None:
        last = logits[0, -1].float().cpu()
        first, *others = map(torch.from_numpy, self._ranks.gather(last.numpy()))
        if not all(one.amax().isfinite() for one in (first, *others)):
            raise BadScores("The model's logits are not finite. Its training may have diverged.")
        with usual_defaults():
            if not all(
                o.shape == first.shape and predict_alike(o, first, self._dtype) for o in others
            ):
                raise BrokenModel(
                    "The ranks hold different models. Call the evaluator when their weights agree, "
                    "or give it group=False to score one rank's alone."
                )
            try:
                check_causal(logits, self._dtype)
            except ValueError as error:
                raise BrokenModel(f"The model cannot be scored: {error}") from None

    def _choose_path(self, sample: Tensor, logits: Tensor) -> bool:
        """Whether the head can be applied apart. Each rank tries one row of the sample twice.

        That shows a model that mixes rows, or ranks, while the kernels and their rounding stay.
        """
        ids, expected = (one[[1 - self._ranks.rank % 2] * 2] for one in (sample, logits))
        for _ in range(self._forward.has_head + bool(self._forward.last_mlp)):
            if all(self._ranks.gather(self._head_matches(ids, expected.flatten(0, 1)))):
                return True
            self._forward.last_mlp = None
        found = self._forward.logits(ids)
        if not all(self._ranks.gather(predict_alike(found, expected, self._dtype))):
            raise BrokenModel(
                "One sequence's logits depend on others. The model must take ids of (batch, "
                "length), and keep no state between calls. Under tensor parallelism, give the "
                "evaluator the data-parallel `group`."
            )
        return False

    def _head_matches(self, ids: Tensor, expected: Tensor) -> bool:
        places = torch.arange(1, ids.numel(), 3, device=expected.device)

        def all_logits(head: Head, states: Tensor) -> tuple[Tensor | None, Tensor]:
            if type(head.weight.data) is not Tensor:  # still sharded, or quantized
                return None, states[:0]
            loud = states[-1:] * _LARGE_LOGIT / expected[places[-1]].abs().max().clamp(min=1e-3)
            tiles = head.tiles(torch.cat([states, loud.to(states)]))
            return torch.cat([tile for _, tile in tiles], 1), loud

        found, own = self._forward.at_head(ids, places, all_logits)
        if found is None:
            return False
        pairs = (found[:-1], expected[places]), (found[-1:], own)
        return all(agree(ours, theirs.to(ours), self._dtype) for ours, theirs in pairs)


def _dtype_of(output: Any) -> torch.dtype | None:
    return output.dtype if isinstance(output, Tensor) and output.is_floating_point() else None
