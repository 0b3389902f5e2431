"""Scores a borrowed module. An engine serves one call, since the model changes between calls."""

import functools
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
from ray_eval.engines.head import Head, Reducer, agree, reduce_at, target_logprobs
from ray_eval.engines.isolation import usual_defaults
from ray_eval.engines.live.forward import (
    Forward,
    config_of,
    is_of_transformers,
    needs_whole_windows,
)
from ray_eval.engines.live.ranks import Ranks
from ray_eval.engines.live.wrappers import count_whole
from ray_eval.engines.torch.trees import TreeScorer, longest_row

# These are small enough to fit beside an optimizer's state, and to give many ranks a batch each.
_BATCH_TOKENS = {"cpu": 1024, "gpu": 8192}
_LOGITS_AT_ONCE = 2**28
_SAMPLE_TOKENS = 16
_SAMPLE_IDS = 64  # the sample has low ids, since the model's vocabulary is not known yet
_LARGE_LOGIT = 100  # a cap or clamp that we do not know of shows at this size


class LiveEngine:
    """Every rank must make the same calls. Each then makes the same number of forward passes."""

    can_swap = False

    def __init__(
        self, module: nn.Module, ranks: Ranks, longest: int, highest_id: int, tokens: int | None
    ) -> None:
        """`longest` is the length of a window, and `tokens` is the size of a batch."""
        self._module = module
        self._ranks = ranks
        self._longest = longest
        self._highest_id = highest_id
        weights = list(module.parameters())
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
        self.parameters = count_whole(module)
        device = weights[0].device if weights else torch.device("cpu")

        with usual_defaults():
            sample = sample_of(min(highest_id + 1, _SAMPLE_IDS), min(longest - 1, _SAMPLE_TOKENS))
        sample = sample.to(device)
        self._forward = Forward(module, sample)
        logits, self._dtype = self._observe(sample)
        self.vocabulary = logits.shape[2]
        self.dtype = str(self._dtype).removeprefix("torch.")
        self._check(logits)
        self._is_tiled = self._choose_path(sample, logits)
        self.method = "live, tiled head" if self._is_tiled else "live, its own forward pass"

        kind = "gpu" if logits.is_cuda else "cpu"
        self.hardware = describe_hardware(kind, torch.get_num_threads(), ranks.size)
        usual_tokens = _BATCH_TOKENS[kind]
        if not self._is_tiled:
            usual_tokens = min(usual_tokens, _LOGITS_AT_ONCE // self.vocabulary)
        # LongRoPE goes by the length of the batch, so padding would change a window's scores.
        pads = "longrope" not in str(config_of(module).get("rope_parameters"))
        self._batcher = Batcher(tokens or usual_tokens, device, pads, ranks.map)

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        return by_window(windows, logprob=self.reduce_logits(windows, target_logprobs).numpy())

    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        if not self._can_share:
            return self.score(windows)
        return self._tree_scorer.score(windows)

    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        raise NoHead

    def swap(self, spec: EngineSpec) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Leaves the module to the caller, who owns it."""

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._batcher.rows(windows, partial(self._reduced, reducer)).cpu()

    def _reduced(
        self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor, **inputs: Tensor
    ) -> Tensor:
        def reduce(head: Head, states: Tensor) -> tuple[Tensor, Tensor]:
            return head.reduce(states, targets.to(states.device), reducer), states[:0]

        if self._is_tiled:
            rows, _ = self._forward.at_head(fed, places, reduce, **inputs)
            assert rows is not None
            return rows
        logits = self._forward.logits(fed, **inputs)
        with usual_defaults():
            return reduce_at(logits, places, targets, reducer)

    @functools.cached_property
    def _tree_scorer(self) -> TreeScorer:
        module: Any = self._module
        return TreeScorer(
            compute=partial(self._reduced, target_logprobs),
            ordinary=self.score,
            batcher=self._batcher,
            dtype=self._dtype,
            longest_row=longest_row(module.config.get_text_config(), self._longest),
        )

    @functools.cached_property
    def _can_share(self) -> bool:
        """Tries a tree of windows, the first time that one is wanted.

        A model that takes no such mask raises on every rank at the same place, since they all
        feed the same sample. The forward passes that follow bring FSDP back to rest.
        """
        if not is_of_transformers(self._module) or needs_whole_windows(self._module):
            return False
        is_correct = self._tree_scorer.is_correct(min(self._highest_id + 1, self.vocabulary))
        return all(self._ranks.gather(is_correct))

    def _observe(self, sample: Tensor) -> tuple[Tensor, torch.dtype]:
        """Returns the sample's logits, and the dtype of products, which autocast or FSDP may set.

        It also drops the last MLP's fast path unless that layer maps each position to a position.
        """
        dtypes = []
        mlp_calls = []

        def note_dtype(_: nn.Module, __: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.is_floating_point():
                dtypes.append(output.dtype)

        def note_shapes(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            mlp_calls.append([getattr(value, "shape", ())[:-1] for value in (*inputs, output)])

        with ExitStack() as hooks:
            for layer in self._module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(note_dtype))
            if self._forward.last_mlp:
                hooks.enter_context(self._forward.last_mlp.register_forward_hook(note_shapes))
            logits = self._forward.logits(sample)
        if mlp_calls != [[sample.shape, sample.shape]]:
            self._forward.last_mlp = None
        return logits, min([*dtypes, logits.dtype], key=lambda dtype: dtype.itemsize)

    def _check(self, logits: Tensor) -> None:
        last = logits[0, -1].float().cpu().numpy()
        of_ranks = [torch.from_numpy(row) for row in self._ranks.gather(last)]
        if not all(row.amax().isfinite() for row in of_ranks):
            raise BadScores("The model's logits are not finite. Its training may have diverged.")
        first = of_ranks[0]
        with usual_defaults():
            for other in of_ranks[1:]:
                if other.shape != first.shape or not predict_alike(other, first, self._dtype):
                    raise BrokenModel(
                        "The ranks hold different models. Call the evaluator when their weights "
                        "agree, or give it group=False to score one rank's alone."
                    )
            try:
                check_causal(logits, self._dtype)
            except ValueError as error:
                raise BrokenModel(f"The model cannot be scored: {error}") from None

    def _choose_path(self, sample: Tensor, logits: Tensor) -> bool:
        """Tells whether the head can be applied apart.

        Each rank feeds one row of the sample twice. That shows a model that mixes rows or ranks,
        while the kernels and their rounding stay the same.
        """
        row = 1 if self._ranks.rank % 2 == 0 else 0
        ids = sample[[row, row]]
        expected = logits[[row, row]]
        if self._forward.last_mlp and self._head_matches_everywhere(ids, expected):
            return True
        self._forward.last_mlp = None
        if self._forward.has_head and self._head_matches_everywhere(ids, expected):
            return True
        found = self._forward.logits(ids)
        if not all(self._ranks.gather(predict_alike(found, expected, self._dtype))):
            raise BrokenModel(
                "One sequence's logits depend on others. The model must take ids of (batch, "
                "length), and keep no state between calls. Under tensor parallelism, give the "
                "evaluator the data-parallel `group`."
            )
        return False

    def _head_matches_everywhere(self, ids: Tensor, expected: Tensor) -> bool:
        return all(self._ranks.gather(self._head_matches(ids, expected.flatten(0, 1))))

    def _head_matches(self, ids: Tensor, expected: Tensor) -> bool:
        """Compares the tiled head with the model's, on some states and on a magnified one."""
        places = torch.arange(1, ids.numel(), 3, device=expected.device)

        def all_logits(head: Head, states: Tensor) -> tuple[Tensor | None, Tensor]:
            if type(head.weight.data) is not Tensor:  # it is still sharded, or quantized
                return None, states[:0]
            largest = expected[places[-1]].abs().max().clamp(min=1e-3)
            magnified = states[-1:] * _LARGE_LOGIT / largest
            return head.logits(torch.cat([states, magnified.to(states)])), magnified

        found, of_magnified = self._forward.at_head(ids, places, all_logits)
        if found is None:
            return False
        if not agree(found[:-1], expected[places].to(found), self._dtype):
            return False
        return agree(found[-1:], of_magnified.to(found), self._dtype)
