"""vLLM runs the model. Log-probs come from the tiled head, or else from vLLM itself."""

import functools
import gc
import json
import tempfile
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
from ray_eval.core.patching import environment
from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, NoHead, Scores, T, Window, by_window
from ray_eval.engines.head import Head, Reducer, agree, target_logprobs
from ray_eval.engines.prefixes import Branch, as_given, in_order, in_trees, shares_correctly
from ray_eval.engines.torch.counting import count_parameters
from ray_eval.engines.unused_weights import check_files, names_in
from ray_eval.engines.vllm import private, rows, settings
from ray_eval.engines.vllm.rows import Wanted
from ray_eval.engines.vllm.tap import PerChunk
from ray_eval.spec import engine_options

# On a GPU, it is long enough to show a kernel that takes short cuts beyond a sliding window.
_SAMPLE_TOKENS = {"cpu": 17, "gpu": 2049}
_SAMPLE_ENDING = 8


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        cpu.set_up(spec.threads)
        self._spec = spec
        _check_threads(spec)
        _check_files(spec)
        self._llm = _start(spec)
        self._unbiased = self._ask_ranks("unbiased_layers")[0]
        _check_files(spec, self._unbiased)  # a model on the hub may only now be downloaded
        width = engine_options.width(spec.options)
        self.hardware: str = self._ask_ranks("describe_hardware", spec.device, width)[0]
        self.can_swap = all(self._ask_ranks("can_swap"))
        self._ask_ranks("widen_logits")
        self._cache = self._llm.llm_engine.vllm_config.cache_config
        self._take_fast_paths()
        self.parameters = count_parameters(spec)

    def swap(self, spec: EngineSpec) -> None:
        _check_threads(spec)
        _check_files(spec)
        self._ask_ranks("swap", spec.model, spec.revision)
        _check_files(spec, self._unbiased)
        self._take_fast_paths()
        self.parameters = count_parameters(spec)

    def close(self) -> None:
        private.shut_down(self._llm)
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        try:
            return self._from_head(windows)
        except NoHead:
            self.fall_back()
        return self._from_prompt_logprobs(windows)

    def score_sharing(self, windows: Sequence[Window]) -> list[Scores]:
        if not (self._has_tap and "shared prefixes" in self.fast_paths):
            return self.score(windows)
        scores = self._from_cache(windows)
        # The tap gives NaN for rows that it could not tell apart from others.
        missing = [n for n in range(len(windows)) if np.isnan(scores[n]["logprob"]).any()]
        if missing:
            rescored = self.score([windows[n] for n in missing])
            for number, of_window in zip(missing, rescored, strict=True):
                scores[number] = of_window
        return scores

    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._reduced(self._feed(windows), reducer)

    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        return self._tapped(self._feed(windows), _states, work)

    def fall_back(self) -> None:
        """Uses vLLM's own prompt log-probs from now on."""
        self._has_tap = False
        self.method = "prompt log-probs"
        if private.uses_v2_runner(self._llm.llm_engine.vllm_config):
            private.set_prefill_chunk(self._llm, settings.chunk(self._spec))
        else:
            private.set_prefill_chunk(self._llm, settings.small_chunk(self._spec))

    def _use_tap(self) -> None:
        self._has_tap = True
        self.method = "tiled head"
        private.set_prefill_chunk(self._llm, settings.chunk(self._spec))

    def _take_fast_paths(self) -> None:
        self.fast_paths: list[str] = []
        if not self._is_tap_correct():
            self.fall_back()
            return
        self._use_tap()
        if self._is_cache_correct():
            self.fast_paths.append("shared prefixes")

    def _is_tap_correct(self) -> bool:
        """Tells whether the tap gives what vLLM's own prompt log-probs give."""
        if settings.hides_head(self._spec.options) or not all(self._ask_ranks("attach_tap")):
            return False
        model = self._llm.llm_engine.model_config
        length = min(self._spec.longest_window, _SAMPLE_TOKENS[self._spec.device])
        drawn = np.random.default_rng(0).integers(model.get_vocab_size(), size=(2, length))
        sample = [Window(ids, np.arange(length) > 0) for ids in drawn]
        self._use_tap()
        try:
            found = self._from_head(sample)
        except NoHead:
            return False
        self.fall_back()
        expected = self._from_prompt_logprobs(sample)
        return agree(_joined(found), _joined(expected), model.dtype)

    def _is_cache_correct(self) -> bool:
        """Tells whether windows get the same log-probs after a cached prefix."""
        model = self._llm.llm_engine.model_config
        prefix = self._cache.block_size + 3
        is_too_short = self._spec.longest_window <= prefix + _SAMPLE_ENDING
        if is_too_short or not self._cache.enable_prefix_caching:
            return False
        vocabulary = model.get_vocab_size()
        return shares_correctly(
            self._from_cache, self._from_head, vocabulary, prefix, _SAMPLE_ENDING, model.dtype
        )

    def _from_cache(self, windows: Sequence[Window]) -> list[Scores]:
        branches = in_order(windows)
        logprobs = self._reduced(self._feed_trees(branches), target_logprobs)
        return as_given(branches, logprobs.numpy())

    def _from_head(self, windows: Sequence[Window]) -> list[Scores]:
        return by_window(windows, logprob=self.reduce_logits(windows, target_logprobs).numpy())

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

    def _feed(self, windows: Sequence[Window]) -> Iterator[Wanted]:
        for batch in _in_one_step(windows, settings.chunk(self._spec)):
            self._generate(batch, reads_cache=False)
            yield rows.whole(batch)

    def _feed_trees(self, branches: Sequence[Branch]) -> Iterator[Wanted]:
        self._llm.reset_prefix_cache()  # so that no sum depends on what was scored before
        chunk = settings.chunk(self._spec)
        for tree in in_trees(branches, lambda _: chunk * 3 // 4, chunk, self._cache.block_size):
            leaves = [leaf.window for leaf in rows.leaves_of(tree)]
            replies = self._generate(leaves, reads_cache=True)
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
        """Has every rank's tap listen while `fed` runs the model. Returns each rank's `work`."""
        if not self._has_tap:
            raise NoHead
        self._ask_ranks("ask_tap", "listen")
        for wanted in fed:
            self._ask_ranks("ask_tap", "take", wanted, per_chunk)
        answers = self._ask_ranks("ask_tap", "finish", work)
        if not all(answers):
            raise NoHead
        return [answer[0] for answer in answers]

    def _ask_ranks(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of `worker.Extension` on every rank."""
        return list(self._llm.collective_rpc(method, args=arguments))


def _start(spec: EngineSpec) -> Any:
    """Starts vLLM. If a rank fails, the error names the cause that the rank wrote to a file."""
    with tempfile.NamedTemporaryFile("r") as file, environment({settings.RANK_ERRORS: file.name}):
        try:
            return LLM(**settings.with_memory_share(settings.for_model(spec)))
        except Exception as error:
            cause = file.readline().strip()
            if cause:
                raise RuntimeError(f"a rank failed with {cause}") from error
            raise


def _states(_: Head, states: Tensor, __: Tensor) -> Tensor:
    return states


def _of_first_rank(head: Head, rows: Tensor) -> Tensor:
    """Every rank has the same rows, so only the first sends them."""
    if head.first > 0:
        rows = rows[:0].clone()
    return rows.cpu()


def _joined(scores: list[Scores]) -> Tensor:
    return torch.tensor(np.concatenate([of_window["logprob"] for of_window in scores]))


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
    """Refuses unused weights. vLLM skips some of those, and names no cause for the others."""
    file: object = f"{spec.model}/config.json"
    if not Path(spec.model).is_dir():
        file = try_to_load_from_cache(spec.model, "config.json", revision=spec.revision)
    if not isinstance(file, str):  # it is not downloaded yet
        return
    config = json.loads(Path(file).read_bytes())
    config |= spec.options.get("hf_overrides") or {}
    config |= config.get("text_config") or {}
    names = names_in(Location.parse(file).parent)
    check_files(names, config, spec.options, spec.unused_weights, unbiased)


def _prompts(windows: Sequence[Window]) -> list[Any]:
    # A prompt must leave room for one generated token, so the last target takes its place.
    return [{"prompt_token_ids": window.ids[:-1].tolist()} for window in windows]


def _in_one_step(windows: Sequence[Window], tokens: int) -> Iterator[list[Window]]:
    """Yields windows that fit in one prefill chunk, or a long one alone, so none interleave."""
    batch: list[Window] = []
    room = tokens
    for window in windows:
        fed = len(window.ids) - 1
        if batch and fed > room:
            yield batch
            batch = []
            room = tokens
        batch.append(window)
        room -= fed
    yield batch


def _read(reply: Any, window: Window) -> Scores:
    """Returns the log-probs of the targets that the reply has. The caller notices missing ones."""
    is_found = np.zeros(len(window.ids), bool)
    logprobs = np.zeros(len(window.ids), np.float32)
    parts = [(0, reply.prompt_logprobs), (len(window.ids) - 1, reply.outputs[0].logprobs)]
    for first, flat in parts:
        if not flat:
            continue
        entries = np.subtract(flat.end_indices, flat.start_indices)
        positions = first + np.repeat(np.arange(len(entries)), entries)
        is_target = window.ids[positions] == np.asarray(flat.token_ids)
        is_found[positions[is_target]] = True
        logprobs[positions[is_target]] = np.asarray(flat.logprobs)[is_target]
    return {"logprob": logprobs[window.targets & is_found]}
