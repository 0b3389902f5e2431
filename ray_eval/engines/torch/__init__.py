"""The torch engine runs any Transformers causal model, a GGUF file, or a factory's module."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray_eval.engines.base import Ability, Engine, EngineSpec
from ray_eval.engines.declaration import Declaration, Refusal, Request

_WIDEST_GATED = 4096  # a module has no hidden states, so a gate stores all its logits


class Torch(Declaration):
    name = "torch"
    formats = ("transformers", "gguf", "module")
    options = (
        "attn_implementation",
        "gpu_memory_utilization",
        "hf_overrides",
        "max_num_batched_tokens",
        "pipeline_parallel_size",
        "tensor_parallel_size",
    )
    neutral_options = ("gpu_memory_utilization", "max_num_batched_tokens")
    small_options: Mapping[str, Any] = {
        "max_num_batched_tokens": 128,
        "gpu_memory_utilization": 0.2,
    }
    width_option = "pipeline_parallel_size"
    option_cure = "Remove it, or use vLLM or llama-cpp, if one of them has this option."
    ability_cure = (
        f"a factory's module gives only up to a vocabulary of {_WIDEST_GATED:,}. Score both "
        "models with `run`, and use `compare`."
    )
    swaps_architectures = True

    def import_engine(self, spec: EngineSpec) -> Callable[[EngineSpec], Engine]:
        if spec.own:
            from ray_eval.engines.torch.module import ModuleEngine

            return ModuleEngine
        from ray_eval.engines.torch.engine import TorchEngine

        return TorchEngine

    def abilities(self, spec: EngineSpec) -> Collection[Ability]:
        if spec.own and spec.own.vocabulary > _WIDEST_GATED:
            return [Ability.LOGITS]
        return [Ability.LOGITS, Ability.STATES]

    def refusal(self, request: Request) -> Refusal | None:
        if request.options.get("tensor_parallel_size", 1) > 1:
            reason = f"{self.title} cannot honour the engine option 'tensor_parallel_size'"
            return Refusal(reason, "Use pipeline_parallel_size, or use vLLM.")
        if request.format == "gguf" and request.config.get("model_type") == "gemma4":
            reason = "Transformers misreads a Gemma 4 from GGUF"
            return Refusal(reason, "Use the engine llama-cpp, or Transformers' format.")
        return super().refusal(request)


DECLARATION = Torch()
