"""vLLM runs the model. Log-probs come from the tiled head, or else from vLLM itself."""

import gc
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from vllm import LLM, SamplingParams

from ray_eval.core.files import Location
from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, NoHead, Scores, Window, by_window
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Head, Reducer, agree, target_logprobs
from ray_eval.engines.unused_weights import check_files, names_in
from ray_eval.engines.vllm import private, settings
from ray_eval.engines.vllm.tap import NotSeen, Tap
from ray_eval.spec import engine_options


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        cpu.set_up(spec.threads)
        self._spec, self._arguments = spec, settings.arguments(spec)
        _check_files(spec)
        self._llm = LLM(**self._arguments)
        self._unbiased, *_ = self._llm.collective_rpc("unbiased_layers")
        _check_files(spec, self._unbiased)  # those of a model on the hub may only now be here
        self.hardware = describe_hardware(
            spec.device, spec.threads, engine_options.width(spec.options)
        )
        self.can_swap = all(self._llm.collective_rpc("can_swap"))
        self._use(self._checked_tap())

    def swap(self, spec: EngineSpec) -> None:
        _check_files(spec)
        self._llm.collective_rpc("swap", args=(spec.model, spec.revision))
        _check_files(spec, self._unbiased)
        self._use(self._checked_tap())

    def close(self) -> None:
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        if self._tap:
            try:
                return self._from_head(self._tap, windows)
            except NotSeen:
                self._use(None)
        return self._from_prompt_logprobs(windows)

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        if not self._tap:
            raise NoHead
        try:
            return self._reduced(self._tap, windows, reducer)
        except NotSeen:
            raise NoHead from None

    @torch.inference_mode()
    def head_and_states(self, windows: Sequence[Window]) -> tuple[Head, Tensor]:
        if not self._tap:
            raise NoHead
        try:
            return self._tap.head, torch.cat([rows for rows, _ in self._tapped(self._tap, windows)])
        except NotSeen:
            raise NoHead from None

    def _use(self, tap: Tap | None) -> None:
        self._tap, self.method = tap, "tiled head" if tap else "prompt log-probs"
        private.set_prefill_chunk(
            self._llm,
            self._arguments["max_num_batched_tokens"]
            if tap
            else settings.chunk_for_prompt_logprobs(self._spec),
        )

    def _checked_tap(self) -> Tap | None:
        """The tap, if it gives what vLLM's own prompt log-probs give."""
        if engine_options.hides_head(self._spec.options):
            return None
        model = self._llm.llm_engine.model_config
        if not (tap := Tap.on(self._llm.apply_model(lambda module: module)[0], model)):
            return None
        shape = 2, min(self._spec.longest_window, 17)
        rows = np.random.default_rng(0).integers(model.get_vocab_size(), size=shape)
        sample = [Window(ids, np.arange(len(ids)) > 0) for ids in rows]
        try:
            both = self._from_head(tap, sample), self._from_prompt_logprobs(sample)
        except NotSeen:
            return None
        ours, own = (torch.tensor(np.concatenate([s["logprob"] for s in one])) for one in both)
        return tap if agree(ours, own, model.dtype) else None

    def _from_head(self, tap: Tap, windows: Sequence[Window]) -> list[Scores]:
        logprobs = self._reduced(tap, windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    @torch.inference_mode()
    def _reduced(self, tap: Tap, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return torch.cat([tap.head.reduce(*found, reducer) for found in self._tapped(tap, windows)])

    def _tapped(self, tap: Tap, windows: Sequence[Window]) -> Iterator[tuple[Tensor, Tensor]]:
        request = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        for batch in _in_one_step(windows, self._arguments["max_num_batched_tokens"]):
            with tap.listening():
                self._llm.generate(_prompts(batch), request, use_tqdm=False)
            yield tap.states_and_targets(batch)

    def _from_prompt_logprobs(self, windows: Sequence[Window]) -> list[Scores]:
        requests = [
            SamplingParams(
                prompt_logprobs=0,
                max_tokens=1,
                temperature=0,
                logprob_token_ids=[int(window.ids[-1])],
                flat_logprobs=True,
                detokenize=False,
            )
            for window in windows
        ]
        replies = self._llm.generate(_prompts(windows), requests, use_tqdm=False)
        return [_read(reply, window) for reply, window in zip(replies, windows, strict=True)]


def _check_files(spec: EngineSpec, unbiased: Collection[str] = ()) -> None:
    """vLLM passes over some weights that it has no place for, and names no cause for the others."""
    file: object = f"{spec.model}/config.json"
    if not Path(spec.model).is_dir():
        file = try_to_load_from_cache(spec.model, "config.json", revision=spec.revision)
    if isinstance(file, str):
        config = json.loads(Path(file).read_bytes()) | (spec.options.get("hf_overrides") or {})
        config |= config.get("text_config") or {}
        names = names_in(Location.parse(file).parent)
        check_files(names, config, spec.options, spec.unused_weights, unbiased)


def _prompts(windows: Sequence[Window]) -> list[Any]:
    # A prompt must leave room for one generated token, so the last target takes its place.
    return [{"prompt_token_ids": window.ids[:-1].tolist()} for window in windows]


def _in_one_step(windows: Sequence[Window], tokens: int) -> Iterator[list[Window]]:
    """Windows that fit in one prefill chunk, or a long one alone, so that none are interleaved."""
    batch: list[Window] = []
    room = tokens
    for window in windows:
        if batch and len(window.ids) - 1 > room:
            yield batch
            batch, room = [], tokens
        batch.append(window)
        room -= len(window.ids) - 1
    yield batch


def _read(reply: Any, window: Window) -> Scores:
    """The log-probs of the targets that the reply has. The caller notices any that it lacks."""
    found = np.zeros(len(window.ids), bool)
    logprobs = np.zeros(len(window.ids), np.float32)
    for flat, first in (reply.prompt_logprobs, 0), (reply.outputs[0].logprobs, len(window.ids) - 1):
        if flat:
            entries = np.subtract(flat.end_indices, flat.start_indices)
            places = first + np.repeat(np.arange(len(entries)), entries)
            is_target = window.ids[places] == np.asarray(flat.token_ids)
            found[places[is_target]] = True
            logprobs[places[is_target]] = np.asarray(flat.logprobs)[is_target]
    return {"logprob": logprobs[window.targets & found]}
