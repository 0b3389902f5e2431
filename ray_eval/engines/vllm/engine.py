"""vLLM runs the model. Log-probs come from the tiled head, or else from vLLM itself."""

import functools
import gc
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from vllm import LLM, SamplingParams

from ray_eval.core.files import Location
from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, NoHead, Scores, T, Window, by_window
from ray_eval.engines.head import Head, Reducer, agree, target_logprobs
from ray_eval.engines.prefixes import Branch, as_given, in_order, in_trees, shares_correctly
from ray_eval.engines.unused_weights import check_files, names_in
from ray_eval.engines.vllm import private, rank_errors, rows, settings
from ray_eval.engines.vllm.rows import Wanted
from ray_eval.engines.vllm.tap import PerChunk
from ray_eval.spec import engine_options

# On a GPU, long enough to show a kernel that takes short cuts beyond a sliding window.
_SAMPLE_TOKENS = {"cpu": 17, "gpu": 2049}


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        cpu.set_up(spec.threads)
        self._spec = spec
        _check_threads(spec)
        _check_files(spec)
        with rank_errors.named():
            self._llm = LLM(**settings.with_memory_share(spec))
        self._unbiased, *_ = self._llm.collective_rpc("unbiased_layers")
        _check_files(spec, self._unbiased)  # those of a model on the hub may only now be here
        devices = spec.device, engine_options.width(spec.options)
        self.hardware: str = self._llm.collective_rpc("describe_hardware", args=devices)[0]
        self.can_swap = all(self._llm.collective_rpc("can_swap"))
        self._llm.collective_rpc("widen_logits")
        self._cache = self._llm.llm_engine.vllm_config.cache_config
        self._take_fast_paths()

    def swap(self, spec: EngineSpec) -> None:
        _check_threads(spec)
        _check_files(spec)
        self._llm.collective_rpc("swap", args=(spec.model, spec.revision))
        _check_files(spec, self._unbiased)
        self._take_fast_paths()

    def close(self) -> None:
        private.shut_down(self._llm)
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        try:
            return self._from_head(windows)
        except NoHead:
            self.use_tap(False)
        return self._from_prompt_logprobs(windows)

    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        if not (self.fast_paths and self._has_tap):
            return self.score(windows)
        scores = self._from_cache(windows)
        unfound = [n for n, one in enumerate(scores) if np.isnan(one["logprob"]).any()]
        again = self.score([windows[n] for n in unfound]) if unfound else []
        for number, own in zip(unfound, again, strict=True):
            scores[number] = own
        return scores

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._reduced(self._feed(windows), reducer)

    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        return self._tapped(self._feed(windows), _states, work)

    def fall_back(self) -> None:
        self.use_tap(False)

    def use_tap(self, uses: bool) -> None:
        self._has_tap, self.method = uses, "tiled head" if uses else "prompt log-probs"
        is_whole = uses or private.uses_v2_runner(self._llm.llm_engine.vllm_config)
        private.set_prefill_chunk(
            self._llm, settings.chunk(self._spec) if is_whole else settings.small_chunk(self._spec)
        )

    def _is_tap_right(self) -> bool:
        """Whether it gives what vLLM's own prompt log-probs give."""
        is_hidden = settings.hides_head(self._spec.options)
        if is_hidden or not all(self._llm.collective_rpc("attach_tap")):
            return False
        self.use_tap(True)
        model = self._llm.llm_engine.model_config
        shape = 2, min(self._spec.longest_window, _SAMPLE_TOKENS[self._spec.device])
        drawn = np.random.default_rng(0).integers(model.get_vocab_size(), size=shape)
        sample = [Window(ids, np.arange(len(ids)) > 0) for ids in drawn]
        try:
            tapped = self._from_head(sample)
        except NoHead:
            return False
        self.use_tap(False)
        both = tapped, self._from_prompt_logprobs(sample)
        ours, own = (torch.tensor(np.concatenate([s["logprob"] for s in one])) for one in both)
        return agree(ours, own, model.dtype)

    def _take_fast_paths(self) -> None:
        self.use_tap(self._is_tap_right())
        model, block = self._llm.llm_engine.model_config, self._cache.block_size
        can_share = self._has_tap and self._cache.enable_prefix_caching
        shape = model.get_vocab_size(), block + 3, 8, model.dtype
        is_right = can_share and self._spec.longest_window > block + 11
        is_right = is_right and shares_correctly(self._from_cache, self._from_head, *shape)
        self.fast_paths = ["shared prefixes"] if is_right else []

    def _from_cache(self, windows: Sequence[Window]) -> list[Scores]:
        branches = in_order(windows)
        return as_given(
            branches, self._reduced(self._feed_trees(branches), target_logprobs).numpy()
        )

    def _from_head(self, windows: Sequence[Window]) -> list[Scores]:
        return by_window(windows, logprob=self.reduce_logits(windows, target_logprobs).numpy())

    def _feed(self, windows: Sequence[Window]) -> Iterator[Wanted]:
        for batch in _in_one_step(windows, settings.chunk(self._spec)):
            self._generate(batch, reads_cache=False)
            yield rows.whole(batch)

    def _feed_trees(self, branches: Sequence[Branch]) -> Iterator[Wanted]:
        self._llm.reset_prefix_cache()  # so that no sum depends on what was scored before
        chunk = settings.chunk(self._spec)
        for tree in in_trees(branches, lambda _: chunk * 3 // 4, chunk, self._cache.block_size):
            replies = self._generate(
                [leaf.window for leaf in rows.leaves_of(tree)], reads_cache=True
            )
            yield rows.after_cache(tree, [reply.num_cached_tokens or 0 for reply in replies])

    def _generate(self, windows: Sequence[Window], *, reads_cache: bool) -> Any:
        request = SamplingParams(
            max_tokens=1, temperature=0, detokenize=False, skip_reading_prefix_cache=not reads_cache
        )
        return self._llm.generate(_prompts(windows), request, use_tqdm=False)

    def _reduced(self, fed: Iterator[Wanted], reducer: Reducer) -> Tensor:
        return self._tapped(fed, partial(Head.reduce, reducer=reducer), _of_first_rank)[0]

    def _tapped(
        self, fed: Iterator[Wanted], per_chunk: PerChunk, work: Callable[[Head, Tensor], T]
    ) -> list[T]:
        if not self._has_tap:
            raise NoHead
        self._ask_taps("listen")
        for wanted in fed:
            self._ask_taps("take", wanted, per_chunk)
        if not all(answers := self._ask_taps("finish", work)):
            raise NoHead
        return [answer for (answer,) in answers]

    def _ask_taps(self, *call: object) -> list[Any]:
        return list(self._llm.collective_rpc("ask_tap", args=call))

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


def _states(_: Head, states: Tensor, __: Tensor) -> Tensor:
    return states


def _of_first_rank(head: Head, made: Tensor) -> Tensor:
    return (made[:0].clone() if head.first else made).cpu()


@functools.cache
def _first_thread_count() -> int:
    return torch.get_num_threads()


def _check_threads(spec: EngineSpec) -> None:
    """Refuses to load weights on a CPU with another number of threads than the first time.

    vLLM packs a matrix in a layout that depends on the number of threads. It caches kernels by the
    matrix's shape alone, for the life of the process, so they would misread a second layout.
    """
    if spec.device == "cpu" and torch.get_num_threads() != _first_thread_count():
        raise RuntimeError(
            f"vLLM has run in this process with {_first_thread_count()} thread(s), and would give "
            f"wrong results with {torch.get_num_threads()}. Use the executor ray."
        )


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
