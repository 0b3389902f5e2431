"""How vLLM is set up, and whether it can serve a model."""

import dataclasses
import inspect
import os
from typing import Any

from ray_eval.engines.base import EngineSpec
from ray_eval.spec import engine_options

_CHUNK_TOKENS = {"cpu": 1024, "gpu": 16384}
# For prompt log-probs vLLM makes float32 logits of a whole prefill chunk, several times over, and
# its memory plan leaves them out. So that chunk shrinks as the vocabulary grows, and some memory
# is held back.
_LOGITS_AT_ONCE = 2**28
_MEMORY_SHARE = 0.8
_CPU_KV_CACHE_BYTES = 2**31


def chunk_for_prompt_logprobs(spec: EngineSpec) -> int:
    fitting = _LOGITS_AT_ONCE // (spec.vocabulary or 2**18) // 256 * 256 or 256
    return spec.batch_tokens(min(_CHUNK_TOKENS[spec.device], fitting))


def option_names(spec: EngineSpec) -> set[str]:
    set_environment(spec)
    from vllm import LLM, EngineArgs

    return {f.name for f in dataclasses.fields(EngineArgs)} | {*inspect.signature(LLM).parameters}


def check_servable(spec: EngineSpec) -> None:
    """Raises the reason why vLLM cannot serve the model here, if any. Loads no weights."""
    set_environment(spec)
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    if not (
        current_platform.is_cpu() if spec.device == "cpu" else current_platform.is_cuda_alike()
    ):
        raise RuntimeError(f"this build does not run on a {spec.device.upper()}")
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    given = {key: value for key, value in arguments(spec).items() if key in known}
    config = EngineArgs(**given).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise RuntimeError(f"it does not take {config.architecture} for a causal model")
    if spec.device == "cpu" and config.is_attention_free:
        raise RuntimeError("its CPU build lacks kernels for state-space models")
    if spec.device == "cpu" and engine_options.packs_weights(config.hf_config.to_dict()):
        import torch

        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            raise RuntimeError("its CPU kernels for packed weights need AVX-512")
    if spec.device == "cpu" and not config.use_mla:
        from ray_eval.engines.vllm import private

        if not private.cpu_has_heads_of(size := config.get_head_size()):
            raise RuntimeError(f"its CPU build has no attention heads of size {size}")


def set_environment(spec: EngineSpec) -> None:
    os.environ.update(environment_for(spec))


def environment_for(spec: EngineSpec) -> dict[str, str]:
    defaults = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if spec.device == "cpu":
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A window of L+1 at the model's limit L feeds only L tokens, so no position is past it.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # One engine's processes are all on one node.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def arguments(spec: EngineSpec) -> dict[str, Any]:
    chunk = spec.batch_tokens(_CHUNK_TOKENS[spec.device])
    return {
        "distributed_executor_backend": "mp" if engine_options.width(spec.options) > 1 else "uni",
        # Compiling and CUDA graphs pay off in decoding, and scoring decodes nothing.
        "enforce_eager": True,
        "gpu_memory_utilization": _MEMORY_SHARE,
        "skip_tokenizer_init": True,
        "use_tqdm_on_load": False,
        **({"kv_cache_memory_bytes": _CPU_KV_CACHE_BYTES} if spec.device == "cpu" else {}),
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
        "worker_extension_cls": "ray_eval.engines.vllm.loading.Swapping",
    }
