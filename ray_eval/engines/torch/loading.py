"""Loads a Transformers model, and refuses what Transformers would let pass in silence."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GgufConfig,
)
from transformers.utils import logging

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.torch.gguf_files import GgufModel
from ray_eval.engines.unused_weights import check_none_matter
from ray_eval.spec import engine_options


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides Transformers' bars, since the job has one of its own."""

    def hidden(make_bar: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return make_bar(*arguments, **{**keywords, "disable": True})

    before = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


@without_progress_bars()
def load_model(spec: EngineSpec) -> Any:
    overrides = spec.options.get("hf_overrides", {})
    if not engine_options.is_gguf(spec.model):
        return _load(spec, source_of(spec), overrides)
    file = GgufModel(spec.model)
    overrides = file.settings(overrides)
    with file.arguments_for_weights() as source:
        model = _load(spec, source, overrides, quantization_config=GgufConfig(dequantize=True))
    file.complete(model, overrides)
    return model


def source_of(spec: EngineSpec) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` that say where the model is."""
    return {
        "pretrained_model_name_or_path": spec.model,
        "revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
    }


def load_pretrained(model_class: Any, *source: str | None, **arguments: Any) -> Any:
    """Loads a model with its own layers, which newer Transformers would swap for the hub's."""
    return model_class.from_pretrained(*source, use_kernels=False, **arguments)


def _load(spec: EngineSpec, source: dict[str, Any], overrides: dict[str, Any], **more: Any) -> Any:
    config = config_with(source, overrides)
    placing = _take_gpus(spec) if spec.device == "gpu" else {}
    model, report = load_pretrained(
        class_for(config),
        config=config,
        dtype=getattr(torch, spec.dtype),
        attn_implementation=spec.options.get("attn_implementation", attention_for(config)),
        output_loading_info=True,
        **source,
        **placing,
        **more,
    )
    # `GgufModel.complete` counts the unused weights of a GGUF file.
    unused = () if "gguf_file" in source else report["unexpected_keys"]
    check_loaded(report["missing_keys"], unused, config, spec)
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("it does not fit its GPUs. Raise pipeline_parallel_size.")
    return model.eval()


def config_with(source: dict[str, Any], overrides: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(**source)
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise ValueError(f"its config has no {key!r} to override. Fix hf_overrides.")
        setattr(config, key, value)
    return config


def check_loaded(
    missing: Collection[str], unused: Collection[str], config: Any, spec: EngineSpec
) -> None:
    """Refuses missing and unused weights, which Transformers would draw at random or drop."""
    if missing:
        raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
    check_none_matter(unused, config.get_text_config().to_dict(), spec.unused_weights)


def attention_for(config: Any) -> str | None:
    """Picks eager attention if there is a soft cap, which the default omits in silence."""
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if has_soft_cap else None


def class_for(config: Any) -> Any:
    """Picks the auto class. Some multimodal models have none for their language model alone."""
    kind = type(config)
    is_wrapper = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    is_only_wrapped = is_wrapper and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_only_wrapped else AutoModelForCausalLM


def _take_gpus(spec: EngineSpec) -> dict[str, Any]:
    """Returns the arguments that load each weight straight onto one of the worker's GPUs."""
    if not torch.cuda.is_available():
        raise RuntimeError("this torch cannot use the GPU. Install a CUDA build, or use the CPU.")
    share = float(spec.options.get("gpu_memory_utilization", 1))
    max_memory = {}
    for gpu in range(engine_options.width(spec.options)):
        torch.cuda.set_per_process_memory_fraction(share, gpu)
        max_memory[gpu] = int(share * torch.cuda.mem_get_info(gpu)[0])
    if len(max_memory) == 1:
        return {"device_map": {"": 0}}
    return {"device_map": "balanced", "max_memory": max_memory}
