"""Feeds sequences to llama.cpp, one at a time. This runs in the child, and imports no torch."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.ctypeslib import as_array
from numpy.typing import NDArray

from ray_eval.core import libllama, machine
from ray_eval.core.errors import EvaluationError
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.gguf_header import parts_of
from ray_eval.engines.llama_cpp import build, options, private
from ray_eval.engines.llama_cpp.process import Feed, Layout

Rows = NDArray[np.float32]
Outputs = tuple[Rows, Rows | None]
"""Holds logits, and perhaps the hidden states before them. They last until the next batch."""

_LOGITS_AT_ONCE = 2**25
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_ROPE_SCALINGS = {None: -1, "none": 0, "linear": 1, "yarn": 2}
_NO_POOLING = 0


class Decoder:
    def __init__(self, spec: EngineSpec, shared_file: int) -> None:
        obstacle = build.obstacle_to(spec)
        if obstacle:
            raise EvaluationError(f"{obstacle}.")
        model = _load(spec)
        self._context = _new_context(model, spec)
        self._memory = llama_cpp.llama_get_memory(self._context)
        is_causal = self._memory and llama_cpp.llama_get_causal_attn(self._context)
        if not is_causal or llama_cpp.llama_model_has_encoder(model):
            raise EvaluationError("its predictions depend on later tokens. Give a causal model.")
        self._n_ubatch = options.with_defaults(spec.options)["n_ubatch"]
        self._batch_size = llama_cpp.llama_n_ubatch(self._context)
        self._batch = llama_cpp.llama_batch_init(self._batch_size, 0, 1)
        for index in range(self._batch_size):
            self._batch.n_seq_id[index] = 1
            self._batch.seq_id[index][0] = 0

        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        rows = max((_LOGITS_AT_ONCE // vocabulary) >> spec.halvings, 1)
        self._layout = Layout(rows, vocabulary, llama_cpp.llama_model_n_embd_out(model))
        self._logits, self._states = self._layout.mapped(shared_file)
        self._blocks: Iterator[int] = iter(())
        libllama.log_only_warnings()

    def describe(self) -> tuple[Layout, str]:
        return self._layout, f"{build.description()}, n_ubatch {self._n_ubatch}"

    def begin(self, feeds: Sequence[Feed], with_states: bool) -> None:
        self._blocks = self._in_blocks(self._outputs(feeds, with_states))

    def fill(self) -> int:
        """Writes the next targets' rows into the shared memory. Returns how many, and 0 at last."""
        return next(self._blocks, 0)

    def _in_blocks(self, outputs: Iterator[Outputs]) -> Iterator[int]:
        filled = 0
        for logits, states in outputs:
            done = 0
            while done < len(logits):
                count = min(len(logits) - done, self._layout.rows - filled)
                self._logits[filled : filled + count] = logits[done : done + count]
                if states is not None:
                    self._states[filled : filled + count] = states[done : done + count]
                done += count
                filled += count
                if filled == self._layout.rows:
                    yield filled
                    filled = 0
        yield filled

    def _outputs(self, feeds: Sequence[Feed], with_states: bool) -> Iterator[Outputs]:
        last_output = None
        for ids, places, shared in feeds:
            # Answers of one token, such as letters, all follow the same input.
            if last_output and shared == len(ids) and places.tolist() == [last_output[0]]:
                yield last_output[1], None
                continue
            start = self._rewind(min(shared, places[0]))
            # Context and targets go apart, since states can only be had for a whole batch.
            bounds = [
                *range(start, places[0], self._batch_size),
                *range(places[0], len(ids), self._batch_size),
                len(ids),
            ]
            for first, end in itertools.pairwise(bounds):
                own = places[(first <= places) & (places < end)] - first
                self._decode(ids[first:end], first, own, with_states and len(own) > 0)
                last_output = None
                if len(own):
                    outputs = self._fetch(own, end - first, with_states)
                    last_output = first + own[-1], outputs[0][-1:]
                    yield outputs

    def _rewind(self, length: int) -> int:
        """Keeps so many tokens in the cache. Returns 0 if it cannot, as in a recurrent model."""
        memory = self._memory
        if length and llama_cpp.llama_memory_seq_rm(memory, 0, int(length), -1):
            first = llama_cpp.llama_memory_seq_pos_min(memory, 0)
            if (first, llama_cpp.llama_memory_seq_pos_max(memory, 0)) == (0, length - 1):
                return length
        llama_cpp.llama_memory_clear(memory, False)
        return 0

    def _decode(self, ids: NDArray[Any], first: int, places: NDArray[Any], states: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(ids)
        as_array(batch.token, ids.shape)[:] = ids
        as_array(batch.pos, ids.shape)[:] = np.arange(first, first + len(ids))
        is_output = as_array(batch.logits, ids.shape)
        is_output[:] = states
        is_output[places] = True
        llama_cpp.llama_set_embeddings(self._context, states)
        if llama_cpp.llama_decode(self._context, batch):
            raise libllama.failure("cannot score a window")

    def _fetch(self, places: NDArray[Any], fed: int, with_states: bool) -> Outputs:
        _, vocabulary, width = self._layout
        rows = fed if with_states else len(places)
        logits = as_array(llama_cpp.llama_get_logits(self._context), (rows, vocabulary))
        if not with_states:
            return logits, None
        states = as_array(llama_cpp.llama_get_embeddings(self._context), (rows, width))
        return (logits, states) if len(places) == fed else (logits[places], states[places])


def _load(spec: EngineSpec) -> Any:
    path = Path(spec.model)
    size = sum(path.with_name(name).stat().st_size for name in parts_of(path.name))
    # Weights that are repacked for the kernels would be in memory twice if the file were mapped.
    fits = size < machine.free_memory()
    return libllama.load_model(
        spec.model,
        n_gpu_layers=build.gpu_layers(spec),
        load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE if fits else llama_cpp.LLAMA_LOAD_MODE_MMAP,
    )


def _new_context(model: Any, spec: EngineSpec) -> Any:
    values = options.with_defaults(spec.options)
    uses_gpu = build.gpu_layers(spec) != 0
    parameters = libllama.filled(
        llama_cpp.llama_context_default_params(),
        n_ctx=spec.longest_window - 1,  # LongRoPE goes by this, and the last token is not fed
        n_batch=values["n_ubatch"],
        n_ubatch=values["n_ubatch"],
        n_threads=spec.threads,
        n_threads_batch=spec.threads,
        type_k=private.type_code(values["cache_type_k"]),
        type_v=private.type_code(values["cache_type_v"]),
        flash_attn_type=_FLASH_ATTENTION[options.flash_attention(values)],
        rope_scaling_type=_ROPE_SCALINGS[values.get("rope_scaling_type")],
        pooling_type=_NO_POOLING,
        offload_kqv=uses_gpu,
        op_offload=uses_gpu,
        swa_full=spec.shares_prefixes,  # or a sliding window's cache could not be rewound
        **{key: values[key] for key in options.ROPE_NUMBERS if key in values},
    )
    context = llama_cpp.llama_init_from_model(model, parameters)
    if not context:
        raise libllama.failure("cannot run it with these engine options")
    return context
