"""vLLM's prompt log-probs."""

import dataclasses
import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_eval.engines import options
from ray_eval.engines.base import EngineSpec, Scores, Window
from ray_eval.engines.hardware import describe_hardware

# vLLM makes float32 logits for a whole prefill chunk, several times over, and its memory plan
# leaves them out. So the chunk shrinks as the vocabulary grows, and some memory is held back.
_LOGITS_AT_ONCE = 2**28
_MEMORY_SHARE = 0.8


class VllmEngine:
    method = "prompt log-probs"

    def __init__(self, spec: EngineSpec) -> None:
        _set_environment(spec)
        import torch
        from vllm import LLM

        torch.set_num_threads(spec.threads)
        self._llm = LLM(**_arguments(spec))
        self.hardware = describe_hardware(spec.device, spec.threads, options.width(spec.options))

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        from vllm import SamplingParams

        # A prompt must leave room for one generated token, so the last target takes its place.
        prompts = [{"prompt_token_ids": window.ids[:-1].tolist()} for window in windows]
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
        replies = self._llm.generate(prompts, requests, use_tqdm=False)
        return [_read(reply, window) for reply, window in zip(replies, windows, strict=True)]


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


def option_names(spec: EngineSpec) -> set[str]:
    _set_environment(spec)
    from vllm import LLM, EngineArgs

    return {f.name for f in dataclasses.fields(EngineArgs)} | {*inspect.signature(LLM).parameters}


def check_servable(spec: EngineSpec) -> None:
    """Raises the reason why vLLM cannot serve the model here, if any. Loads no weights."""
    _set_environment(spec)
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    if not (
        current_platform.is_cpu() if spec.device == "cpu" else current_platform.is_cuda_alike()
    ):
        raise RuntimeError(f"this build does not run on a {spec.device.upper()}")
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    arguments = {key: value for key, value in _arguments(spec).items() if key in known}
    config = EngineArgs(**arguments).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise RuntimeError(f"it does not take {config.architecture} for a causal model")
    if spec.device == "cpu" and not config.is_attention_free and not config.use_mla:
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        if not CPUAttentionBackend.supports_head_size(size := config.get_head_size()):
            raise RuntimeError(f"its CPU build has no attention heads of size {size}")


def _set_environment(spec: EngineSpec) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # A window of L+1 at the model's limit L feeds only L tokens, so no position is out of range.
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # One engine's processes are all on one node.
    os.environ |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if spec.device == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        if "kv_cache_memory_bytes" not in spec.options:
            os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")


def _arguments(spec: EngineSpec) -> dict[str, Any]:
    chunk = spec.batch_tokens(
        min(8192, _LOGITS_AT_ONCE // (spec.vocabulary or 2**18) // 256 * 256 or 256)
    )
    return {
        "distributed_executor_backend": "mp" if options.width(spec.options) > 1 else "uni",
        # Compiling and CUDA graphs pay off in decoding, and scoring decodes nothing.
        "enforce_eager": True,
        "gpu_memory_utilization": _MEMORY_SHARE,
        "skip_tokenizer_init": True,
        **spec.options,
        "model": spec.model,
        "revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "dtype": spec.dtype,
        "max_model_len": spec.longest_window,
        "max_num_batched_tokens": chunk,
        "max_num_seqs": min(spec.options.get("max_num_seqs", 256), chunk),
        "enable_prefix_caching": False,
        "generation_config": "vllm",
    }
