"""Loads a Transformers model, and refuses what Transformers would let pass in silence."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ray_eval.engines.base import EngineSpec


def setting(config: Any, *names: str) -> float | None:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def load_model(spec: EngineSpec) -> Any:
    if spec.device == "gpu":
        if not torch.cuda.is_available():
            raise RuntimeError(
                "this torch cannot use the GPU. Install a CUDA build, or use the CPU."
            )
        torch.cuda.set_per_process_memory_fraction(
            float(spec.options.get("gpu_memory_utilization", 1))
        )
    source = {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}
    config = AutoConfig.from_pretrained(spec.model, **source)
    for key, value in spec.options.get("hf_overrides", {}).items():
        if not hasattr(config, key):
            raise ValueError(f"its config has no {key!r} to override. Mend hf_overrides.")
        setattr(config, key, value)
    # Transformers' default attention leaves out Gemma-2's soft cap in silence.
    is_capped = setting(config.get_text_config(), "attn_logit_softcapping")
    model, report = AutoModelForCausalLM.from_pretrained(
        spec.model,
        config=config,
        dtype=getattr(torch, spec.dtype),
        attn_implementation=spec.options.get("attn_implementation", "eager" if is_capped else None),
        output_loading_info=True,
        **source,
    )
    # Transformers fills what is missing with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}.")
    return model.to("cuda" if spec.device == "gpu" else "cpu").eval()
