"""Sets vLLM up, and asks it whether it can serve a model. vLLM is imported only when needed."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

from ray_eval.engines.base import EngineSpec
from ray_eval.spec import engine_options

BACKEND = "distributed_executor_backend"
RANK_ERRORS = "RAY_EVAL_RANK_ERRORS"  # names the file to which a rank writes why it did not start

_CHUNK_TOKENS = {"cpu": 1024, "gpu": 16384}
_CPU_KV_CACHE_BYTES = 2**31
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# For prompt log-probs, vLLM's V1 runner makes logits of a whole prefill chunk, so that chunk
# shrinks as the vocabulary grows. V2 makes them a fixed number of rows at a time.
_V1_LOGITS_AT_ONCE = 2**28
_V2_ROWS_AT_ONCE = 1024
_BYTES_PER_LOGIT = 12  # three copies in float32
_BYTES_FOR_MEASURES = 2**31  # tiles, and a gate's states and reference head
_LEAST_SHARE = 0.8
_MOST_SHARE = 0.92
_SHARE_PER_HALVING = 0.02


def hides_head(options: Mapping[str, Any]) -> bool:
    """Tells whether the head would be on a rank that sees no ids, or the model in a CUDA graph."""
    return options.get("pipeline_parallel_size", 1) > 1 or not options.get("enforce_eager", True)


def packs_weights(config: Mapping[str, Any]) -> bool:
    """Tells whether a model with this config.json keeps several weights in each integer."""
    quantization = config.get("quantization_config") or {}
    if quantization.get("quant_method") in ("gptq", "awq"):
        return True
    return quantization.get("format") == "pack-quantized"


def has_linear_attention(config: Mapping[str, Any]) -> bool:
    return "linear_attention" in (config.get("layer_types") or ())


def chunk(spec: EngineSpec) -> int:
    """Returns the number of tokens that are fed in one step."""
    return spec.batch_tokens(_CHUNK_TOKENS[spec.device])


def small_chunk(spec: EngineSpec) -> int:
    """Returns a chunk whose logits fit in memory all at once."""
    fitting = max(_V1_LOGITS_AT_ONCE // _vocabulary(spec) // 256, 1) * 256
    return spec.batch_tokens(min(_CHUNK_TOKENS[spec.device], fitting))


def memory_share(spec: EngineSpec, card_bytes: int, uses_v2: bool) -> float:
    """Returns the share of a GPU that vLLM may plan with. Its plan leaves out logits and tiles."""
    rows = _V2_ROWS_AT_ONCE if uses_v2 else small_chunk(spec)
    unplanned = rows * _vocabulary(spec) * _BYTES_PER_LOGIT + _BYTES_FOR_MEASURES
    share = min(max(1 - unplanned / card_bytes, _LEAST_SHARE), _MOST_SHARE)
    # Otherwise vLLM would give all that a smaller chunk saves to its cache.
    return share - _SHARE_PER_HALVING * spec.halvings


def for_model(spec: EngineSpec) -> EngineSpec:
    """Gives up shared prefixes for a hybrid model, whose layers keep a recurrent state.

    To cache that state, vLLM ends a prompt's step at its last block boundary. The prompts of a
    batch are then fed in pieces between each other, and the tap cannot find their rows.
    """
    if spec.shares_prefixes and _engine_args(spec).create_model_config().is_hybrid:
        return dataclasses.replace(spec, shares_prefixes=False)
    return spec


def with_memory_share(spec: EngineSpec) -> dict[str, Any]:
    """Returns the arguments, sized for this GPU and for the runner that vLLM picks."""
    if spec.device == "cpu" or "gpu_memory_utilization" in spec.options:
        return arguments(spec)
    from vllm.platforms import current_platform

    from ray_eval.engines.vllm import private

    uses_v2 = private.uses_v2_runner(_engine_args(spec).create_engine_config())
    share = memory_share(spec, current_platform.get_device_total_memory(), uses_v2)
    return arguments(spec) | {"gpu_memory_utilization": share}


def arguments(spec: EngineSpec) -> dict[str, Any]:
    """Returns the arguments of `vllm.LLM`."""
    defaults: dict[str, Any] = {
        # Compiling and CUDA graphs pay off in decoding, and scoring decodes nothing.
        "enforce_eager": True,
        # A multimodal model's other towers would take memory, and ask for a tokenizer.
        "language_model_only": True,
        "skip_tokenizer_init": True,
        "use_tqdm_on_load": False,
    }
    if spec.device == "cpu":
        defaults["kv_cache_memory_bytes"] = _CPU_KV_CACHE_BYTES
    if spec.device == "cpu" and spec.shares_prefixes:
        # Prefixes are shared in whole blocks, and a CPU's are otherwise longer than most questions.
        defaults["block_size"] = 32
    fixed = {
        BACKEND: _backend(spec),
        "model": spec.model,
        "revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "dtype": spec.dtype,
        "max_model_len": spec.longest_window,
        "max_num_batched_tokens": chunk(spec),
        "max_num_seqs": min(spec.options.get("max_num_seqs", 256), chunk(spec)),
        # With None, vLLM caches prefixes if the model allows that.
        "enable_prefix_caching": None if spec.shares_prefixes else False,
        # It would leave the last layers out at all but a prompt's last positions.
        "swa_bounded_replay": False,
        "generation_config": "vllm",
        "worker_extension_cls": "ray_eval.engines.vllm.worker.Extension",
    }
    return {**defaults, **spec.options, **fixed}


def set_environment(spec: EngineSpec) -> None:
    os.environ.update(environment_for(spec))


def environment_for(spec: EngineSpec) -> dict[str, str]:
    defaults = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "TRITON_F32_DEFAULT": "ieee",  # or float32 attention is rounded to TF32
    }
    if spec.device == "cpu":
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    environment |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A window of L+1 at the model's limit L feeds only L tokens, so no position is past it.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if spec.device == "cpu" and engine_options.width(spec.options) > 1:
        environment["OMP_NUM_THREADS"] = str(spec.threads)  # of each rank
    if not spec.spans_nodes:
        environment |= _ON_LOOPBACK
    return environment


def option_names(spec: EngineSpec) -> set[str]:
    set_environment(spec)
    from vllm import LLM, EngineArgs

    fields = {field.name for field in dataclasses.fields(EngineArgs)}
    return fields | set(inspect.signature(LLM).parameters)


def check_servable(spec: EngineSpec) -> None:
    """Raises the reason why vLLM cannot serve the model here, if any. It loads no weights."""
    set_environment(spec)
    from vllm.platforms import current_platform

    runs_on = {"cpu": current_platform.is_cpu(), "gpu": current_platform.is_cuda_alike()}
    if not runs_on[spec.device]:
        raise RuntimeError(f"this build does not run on a {spec.device.upper()}")
    config = _engine_args(spec).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise RuntimeError(f"it does not take {config.architecture} for a causal model")
    if spec.device == "cpu":
        _check_cpu_kernels(spec, config)
    if engine_options.width(spec.options) == 1:  # whoever asks may see only one GPU
        _engine_args(spec).create_engine_config()  # this checks a quantization against the GPU


def _check_cpu_kernels(spec: EngineSpec, config: Any) -> None:
    import torch

    from ray_eval.engines.vllm import private

    if config.is_attention_free:
        raise RuntimeError("its CPU build lacks kernels for state-space models")
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    if is_avx2 and packs_weights(config.hf_config.to_dict()):
        raise RuntimeError("its CPU kernels for packed weights need AVX-512")
    if spec.options.get("pipeline_parallel_size", 1) > 1 and config.enforce_eager:
        raise RuntimeError("its CPU build runs no pipeline in eager mode")
    if has_linear_attention(config.hf_text_config.to_dict()) and spec.dtype != "bfloat16":
        raise RuntimeError("its CPU kernels for linear attention need bfloat16")
    if not config.use_mla and not private.cpu_has_heads_of(config.get_head_size()):
        raise RuntimeError(f"its CPU build has no attention heads of size {config.get_head_size()}")


def _engine_args(spec: EngineSpec) -> Any:
    from vllm import EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)}
    return EngineArgs(**{key: value for key, value in arguments(spec).items() if key in known})


def _vocabulary(spec: EngineSpec) -> int:
    return spec.vocabulary or 2**18


def _backend(spec: EngineSpec) -> Any:
    if spec.spans_nodes:
        return "ray"
    # Outside a placement group, "ray" would start a Ray or wait for the GPUs that we hold.
    asked = spec.options.get(BACKEND)
    if asked and asked != "ray":
        return asked
    return "mp" if engine_options.width(spec.options) > 1 else "uni"
