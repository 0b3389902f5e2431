"""Runs a GGUF file in llama.cpp's plainest way, with none of the engine's code."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from scipy.special import entr, log_softmax

from ray_eval.core import machine
from ray_eval.core.child import Child
from ray_eval.engines.base import Window

Values = dict[str, NDArray[Any]]


def plain_passes(path: str, windows: Sequence[Window]) -> tuple[Values, Values, float]:
    """Returns the values of an exact pass and of a rounded one, and the first one's seconds.

    The rounded pass has a bfloat16 cache, and takes a token at a time. In a quantized file that
    is enough to make the activations round differently, as another kernel would.
    """
    with closing(Child("llama.cpp", partial(_PlainModel, path))) as model:
        exact, rounded, seconds = model.call("passes", windows)
    return exact, rounded, seconds


class _PlainModel:
    """Runs in the child, on the CPU's general kernels: no repacking and no flash attention."""

    def __init__(self, path: str) -> None:
        from ray_eval.core import libllama

        self._model = libllama.load_model(path, n_gpu_layers=0, use_extra_bufts=False)

    def passes(self, windows: Sequence[Window]) -> tuple[Values, Values, float]:
        exact = []
        rounded = []
        seconds = 0.0
        for window in windows:
            began = time.perf_counter()
            log_p = self._log_softmax(window, GGMLQuantizationType.F32, len(window.ids))
            seconds += time.perf_counter() - began
            log_q = self._log_softmax(window, GGMLQuantizationType.BF16, 1)
            exact.append(_values(window, log_p))
            rounded.append(_values(window, log_q))
        return _joined(exact), _joined(rounded), seconds

    def _log_softmax(self, window: Window, cache_type: int, at_once: int) -> NDArray[Any]:
        import llama_cpp

        from ray_eval.core import libllama

        fed = window.ids[:-1].tolist()
        settings = libllama.filled(
            llama_cpp.llama_context_default_params(),
            n_ctx=len(window.ids),
            n_batch=len(window.ids),
            n_ubatch=at_once,
            n_threads=machine.cores(),
            n_threads_batch=machine.cores(),
            type_k=cache_type,
            type_v=cache_type,
            flash_attn_type=llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
            offload_kqv=False,
            op_offload=False,
        )
        context = llama_cpp.llama_init_from_model(self._model, settings)
        if not context:
            raise libllama.failure("cannot run it")
        batch = llama_cpp.llama_batch_init(len(fed), 0, 1)
        batch.n_tokens = len(fed)
        for place, token in enumerate(fed):
            batch.token[place] = token
            batch.pos[place] = place
            batch.n_seq_id[place] = 1
            batch.seq_id[place][0] = 0
            batch.logits[place] = True
        if llama_cpp.llama_decode(context, batch):
            raise libllama.failure("cannot score a window")
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        shape = len(fed), llama_cpp.llama_vocab_n_tokens(vocabulary)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)
        found: NDArray[Any] = log_softmax(logits[window.targets[1:]], axis=1)
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        return found


def _values(window: Window, logprobs: NDArray[Any]) -> Values:
    targets = window.ids[window.targets]
    return {
        "logprob": logprobs[np.arange(len(targets)), targets],
        "entropy": entr(np.exp(logprobs)).sum(1),
        "kld": np.zeros(len(targets)),  # the file is its own reference
    }


def _joined(parts: list[Values]) -> Values:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
