"""Any Transformers causal model, on a CPU or a GPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ray_eval.engines.base import EngineSpec, Scores, Window
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, target_logprobs

_BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
_SHORTEST_IN_BATCH = 0.8  # of the longest, which bounds the padding
_ROWS_AT_ONCE = 256  # of the ordinary forward pass's logits, when copied to float32


class TorchEngine:
    def __init__(self, spec: EngineSpec) -> None:
        torch.set_num_threads(spec.threads)
        self._model = _load_model(spec)
        self._batch_tokens = spec.batch_tokens(_BATCH_TOKENS[spec.device])
        # LongRoPE goes by the length of the batch, so padding would change a window's scores.
        rope = str(getattr(self._model.config.get_text_config(), "rope_parameters", ""))
        self._shortest = 1 if "longrope" in rope else _SHORTEST_IN_BATCH
        with torch.inference_mode():
            sample = self._sample(min(spec.longest_window - 1, 16))
            self._check_causal(sample)
            self._head = self._separate_head(sample)
        self.method = "tiled head" if self._head else "ordinary forward pass"
        self.hardware = describe_hardware(spec.device, spec.threads)

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        scores: dict[int, Scores] = {}
        for batch in self._batches([len(window.ids) for window in windows]):
            members = [windows[index] for index in batch]
            ends = np.cumsum([window.targets.sum() for window in members])
            logprobs = np.split(self._score_batch(members).cpu().numpy(), ends[:-1])
            scores |= {i: {"logprob": part} for i, part in zip(batch, logprobs, strict=True)}
        return [scores[index] for index in range(len(windows))]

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

    @torch.inference_mode()
    def _score_batch(self, windows: list[Window]) -> Tensor:
        def padded(rows: list[Any]) -> Tensor:
            # On the right, where a causal model needs no mask to ignore it.
            tensors = [torch.from_numpy(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(self._model.device)

        ids = padded([window.ids for window in windows])
        scored = padded([window.targets for window in windows])[:, 1:]
        fed, targets = ids[:, :-1], ids[:, 1:][scored]
        if self._head:
            return self._head.logprobs(self._hidden(fed)[scored], targets)
        logits = self._logits(fed)[0]
        places = scored[0].nonzero()[:, 0]
        pieces = zip(places.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([target_logprobs(iter([(0, logits[p].float())]), t) for p, t in pieces])

    def _logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=ids, use_cache=False).logits
        return logits

    def _hidden(self, ids: Tensor) -> Tensor:
        """What the model's own forward pass hands to its head, which is not run."""

        def stop(states: Tensor) -> Tensor:
            raise _ReachedHead(states)

        try:
            with self._before_head(stop):
                self._logits(ids)
        except _ReachedHead as reached:
            states: Tensor = reached.args[0]
            return states
        raise LookupError("the forward pass does not call the output embeddings")

    @contextlib.contextmanager
    def _before_head(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        layer = self._model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
            yield

    def _sample(self, length: int) -> Tensor:
        """Two rows of tokens that differ only in their second halves."""
        vocabulary = self._model.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
        ids[1, : length // 2] = ids[0, : length // 2]
        return ids.to(self._model.device)

    def _check_causal(self, sample: Tensor) -> None:
        # A model that sees the answer would get a splendid and meaningless perplexity.
        first, second = self._logits(sample)[:, : sample.shape[1] // 2].float()
        if first.numel() and first.isfinite().all() and not self._agree(first, second):
            raise ValueError("its predictions depend on later tokens. Give a causal model.")

    def _separate_head(self, sample: Tensor) -> Head | None:
        """The head, if applying it apart gives what the ordinary forward pass gives."""
        layer = self._model.get_output_embeddings()
        if type(layer) is not torch.nn.Linear:
            return None
        config = self._model.config.get_text_config()
        times = _setting(config, "logit_scale", "lm_head_multiplier") or 1
        soft_cap = _setting(config, "final_logit_softcapping", "logits_soft_cap")
        scale = times / (_setting(config, "logits_scaling") or 1)
        head = Head(layer.weight, layer.bias, scale, soft_cap)
        try:
            hidden = self._hidden(sample)
        except LookupError:
            return None
        # A cap or clamp that we do not know of shows only on large logits.
        for gain in (1, 100 / max(float(layer(hidden).abs().max()), 1e-3)):
            with self._before_head(lambda states, gain=gain: states * gain):  # type: ignore[misc]
                expected = self._logits(sample).float()
            logits = torch.cat([tile for _, tile in head.tiles(hidden * gain)], dim=-1)
            if logits.shape != expected.shape or not self._agree(logits, expected):
                return None
        return head

    def _agree(self, logits: Tensor, expected: Tensor) -> bool:
        """To within the rounding of the model's dtype."""
        tolerance = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        return bool((logits - expected).norm() <= tolerance * expected.norm())


class _ReachedHead(Exception):
    pass


def _setting(config: Any, *names: str) -> float | None:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _load_model(spec: EngineSpec) -> Any:
    if spec.device == "gpu":
        if not torch.cuda.is_available():
            raise RuntimeError(
                "this torch cannot use the GPU. Install a CUDA build, or use the CPU."
            )
        torch.cuda.set_per_process_memory_fraction(
            float(spec.options.get("gpu_memory_utilization", 1))
        )
    source = {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}
    config = AutoConfig.from_pretrained(spec.model, **source)
    for key, value in spec.options.get("hf_overrides", {}).items():
        if not hasattr(config, key):
            raise ValueError(f"its config has no {key!r} to override. Mend hf_overrides.")
        setattr(config, key, value)
    # Transformers' default attention leaves out Gemma-2's soft cap in silence.
    is_capped = _setting(config.get_text_config(), "attn_logit_softcapping")
    model, report = AutoModelForCausalLM.from_pretrained(
        spec.model,
        config=config,
        dtype=getattr(torch, spec.dtype),
        attn_implementation=spec.options.get("attn_implementation", "eager" if is_capped else None),
        output_loading_info=True,
        **source,
    )
    # Transformers fills what is missing with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}.")
    return model.to("cuda" if spec.device == "gpu" else "cpu").eval()
