"""How vLLM is set up, and whether it can serve a model."""

import dataclasses
import inspect
import os
from typing import Any

from ray_eval.engines.base import EngineSpec
from ray_eval.spec import engine_options

_CHUNK_TOKENS = {"cpu": 1024, "gpu": 16384}
_CPU_KV_CACHE_BYTES = 2**31
_BACKEND = "distributed_executor_backend"
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# For prompt log-probs, vLLM's V1 runner makes logits of a whole prefill chunk, so that chunk
# shrinks as the vocabulary grows. V2 makes them a fixed number of rows at a time.
_V1_LOGITS_AT_ONCE, _V2_ROWS_AT_ONCE = 2**28, 1024
_BYTES_PER_LOGIT = 12  # three copies in float32
_BYTES_FOR_MEASURES = 2**31  # tiles, and a gate's states and reference head
_LEAST_SHARE, _MOST_SHARE, _SHARE_PER_HALVING = 0.8, 0.92, 0.02


def chunk(spec: EngineSpec) -> int:
    """The tokens that are fed in one step."""
    return spec.batch_tokens(_CHUNK_TOKENS[spec.device])


def small_chunk(spec: EngineSpec) -> int:
    fitting = _V1_LOGITS_AT_ONCE // _vocabulary(spec) // 256 * 256 or 256
    return spec.batch_tokens(min(_CHUNK_TOKENS[spec.device], fitting))


def memory_share(spec: EngineSpec, card_bytes: int, uses_v2: bool) -> float:
    """What vLLM may plan with. The rest is for the logits and tiles, which its plan leaves out."""
    rows = _V2_ROWS_AT_ONCE if uses_v2 else small_chunk(spec)
    unplanned = rows * _vocabulary(spec) * _BYTES_PER_LOGIT + _BYTES_FOR_MEASURES
    share = min(max(1 - unplanned / card_bytes, _LEAST_SHARE), _MOST_SHARE)
    # Else vLLM would give all that a smaller chunk saves to its cache.
    return share - _SHARE_PER_HALVING * spec.halvings


def with_memory_share(spec: EngineSpec) -> dict[str, Any]:
    """The arguments, sized for this card and for the runner that vLLM picks."""
    if spec.device == "cpu" or "gpu_memory_utilization" in spec.options:
        return arguments(spec)
    from vllm.platforms import current_platform

    from ray_eval.engines.vllm import private

    uses_v2 = private.uses_v2_runner(_engine_args(spec).create_engine_config())
    share = memory_share(spec, current_platform.get_device_total_memory(), uses_v2)
    return arguments(spec) | {"gpu_memory_utilization": share}


def _vocabulary(spec: EngineSpec) -> int:
    return spec.vocabulary or 2**18


def _engine_args(spec: EngineSpec) -> Any:
    from vllm import EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)}
    return EngineArgs(**{key: value for key, value in arguments(spec).items() if key in known})


def option_names(spec: EngineSpec) -> set[str]:
    set_environment(spec)
    from vllm import LLM, EngineArgs

    return {f.name for f in dataclasses.fields(EngineArgs)} | {*inspect.signature(LLM).parameters}


def check_servable(spec: EngineSpec) -> None:
    """Raises the reason why vLLM cannot serve the model here, if any. Loads no weights."""
    set_environment(spec)
    from vllm.platforms import current_platform

    if not (
        current_platform.is_cpu() if spec.device == "cpu" else current_platform.is_cuda_alike()
    ):
        raise RuntimeError(f"this build does not run on a {spec.device.upper()}")
    config = _engine_args(spec).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise RuntimeError(f"it does not take {config.architecture} for a causal model")
    if spec.device == "cpu" and config.is_attention_free:
        raise RuntimeError("its CPU build lacks kernels for state-space models")
    if spec.device == "cpu" and engine_options.packs_weights(config.hf_config.to_dict()):
        import torch

        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            raise RuntimeError("its CPU kernels for packed weights need AVX-512")
    is_pipeline = spec.options.get("pipeline_parallel_size", 1) > 1
    if spec.device == "cpu" and is_pipeline and config.enforce_eager:
        raise RuntimeError("its CPU build runs no pipeline in eager mode")
    is_linear = engine_options.has_linear_attention(config.hf_text_config.to_dict())
    if spec.device == "cpu" and is_linear and spec.dtype != "bfloat16":
        raise RuntimeError("its CPU kernels for linear attention need bfloat16")
    if spec.device == "cpu" and not config.use_mla:
        from ray_eval.engines.vllm import private

        if not private.cpu_has_heads_of(size := config.get_head_size()):
            raise RuntimeError(f"its CPU build has no attention heads of size {size}")
    if engine_options.width(spec.options) == 1:  # whoever asks may see only one GPU
        _engine_args(spec).create_engine_config()  # which holds a quantization against the card


def set_environment(spec: EngineSpec) -> None:
    os.environ.update(environment_for(spec))


def environment_for(spec: EngineSpec) -> dict[str, str]:
    defaults = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "TRITON_F32_DEFAULT": "ieee",  # or float32 attention is rounded to TF32
    }
    if spec.device == "cpu":
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A window of L+1 at the model's limit L feeds only L tokens, so no position is past it.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if spec.device == "cpu" and engine_options.width(spec.options) > 1:
        environment["OMP_NUM_THREADS"] = str(spec.threads)  # of each rank
    return environment | ({} if spec.spans_nodes else _ON_LOOPBACK)


def arguments(spec: EngineSpec) -> dict[str, Any]:
    return {
        # Compiling and CUDA graphs pay off in decoding, and scoring decodes nothing.
        "enforce_eager": True,
        # A multimodal model's other towers would take memory, and ask for a tokenizer.
        "language_model_only": True,
        "skip_tokenizer_init": True,
        "use_tqdm_on_load": False,
        **({"kv_cache_memory_bytes": _CPU_KV_CACHE_BYTES} if spec.device == "cpu" else {}),
        # Prefixes are shared in whole blocks, and a CPU's are otherwise longer than most questions.
        **({"block_size": 32} if spec.device == "cpu" and spec.shares_prefixes else {}),
        **spec.options,
        _BACKEND: _backend(spec),
        "model": spec.model,
        "revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "dtype": spec.dtype,
        "max_model_len": spec.longest_window,
        "max_num_batched_tokens": chunk(spec),
        "max_num_seqs": min(spec.options.get("max_num_seqs", 256), chunk(spec)),
        "enable_prefix_caching": None if spec.shares_prefixes else False,  # None is where it can
        # It would leave the last layers out at all but a prompt's last positions.
        "swa_bounded_replay": False,
        "generation_config": "vllm",
        "worker_extension_cls": "ray_eval.engines.vllm.worker.Extension",
    }


def _backend(spec: EngineSpec) -> Any:
    if spec.spans_nodes:
        return "ray"
    # Outside a placement group, "ray" would start a Ray or wait for the GPUs that we hold.
    asked = None if engine_options.asks_to_span_nodes(spec.options) else spec.options.get(_BACKEND)
    return asked or ("mp" if engine_options.width(spec.options) > 1 else "uni")
