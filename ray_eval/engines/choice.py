"""What `engine: auto` and `dtype: auto` come to, and which choices are refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_eval.core.errors import InputError, suggest, summarize
from ray_eval.core.versions import Versions
from ray_eval.engines import catalog
from ray_eval.engines.base import Ability, EngineSpec
from ray_eval.engines.hardware import Device
from ray_eval.engines.vllm import settings as vllm_settings
from ray_eval.spec import engine_options

NO_VLLM = "vLLM is not installed"
_LONG_ROPE = "vLLM gives short windows the rotary scaling of long ones"
_OVERFLOW_IN_FLOAT16 = "gemma2", "gemma3", "gemma3_text", "glm4"  # so vLLM refuses it
_FLOAT32_ON_CPU = None, "gguf", "bitsandbytes", "compressed-tensors", "torchao"


@dataclass(frozen=True)
class Request:
    """What a job asks for one model, with the facts about it that bear on the choice."""

    name: str
    engine: str
    options: Mapping[str, Any]
    is_gguf: bool
    is_module: bool = False
    is_match: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    crosses_long_rope: bool = False
    crosses_dynamic_rope: bool = False

    @property
    def may_use_vllm(self) -> bool:
        is_torch_only = self.engine == "auto" and "attn_implementation" in self.options
        return self.engine != "torch" and not is_torch_only and not self.is_gguf


def check_named(request: Request) -> None:
    """Refuses an engine that the job names, and that cannot do as it asks."""
    if request.engine == "torch":
        _check_torch_options(request)
    if request.engine == "vllm" and request.is_gguf:
        raise InputError(f"{request.name}: GGUF files run on torch. Use the engine auto or torch.")


def narrowed(request: Request, needs: Collection[Ability]) -> str:
    """The engine, as far as the job alone settles it."""
    if request.is_module:
        return "torch"
    check_named(request)
    given = request.options
    hides_needs = needs and engine_options.hides_head(given)
    needs_torch = hides_needs and not engine_options.beyond_torch(given)
    return "torch" if request.engine == "auto" and needs_torch else request.engine


def auto_dtype(request: Request, own_dtype: str, device: Device) -> str:
    if device.kind == "cpu":
        return "bfloat16" if _needs_bfloat16_on_cpu(request) else "float32"
    able = ["bfloat16"] if device.has_bfloat16 else []
    able += [] if request.config.get("model_type") in _OVERFLOW_IN_FLOAT16 else ["float16"]
    if own_dtype in able or (own_dtype == "float32" and request.quantization in (None, "gguf")):
        return own_dtype
    # Quantized kernels take only 16 bits, and some of GPTQ's and AWQ's only float16.
    is_for_float16 = request.quantization in ("gptq", "awq") and "float16" in able
    return "float16" if is_for_float16 else next(iter(able), "float32")


def _needs_bfloat16_on_cpu(request: Request) -> bool:
    """vLLM's kernels for these take no float32."""
    if request.engine == "vllm" and engine_options.has_linear_attention(request.config):
        return True
    is_packed = engine_options.packs_weights(request.config)
    return request.may_use_vllm and (is_packed or request.quantization not in _FLOAT32_ON_CPU)


def vllm_among(installed: Mapping[str, Versions]) -> Versions | None:
    return installed.get("vllm")


def obstacle_to_vllm(name: str, spec: EngineSpec) -> str:
    """Why vLLM cannot serve the model here, or nothing. This imports vLLM."""
    try:
        known = vllm_settings.option_names(spec)
        for key in spec.options.keys() - known:
            raise InputError(f"{name}: unknown engine option {key!r}. {suggest(key, known)}")
        vllm_settings.check_servable(spec)
    except InputError:
        raise
    except Exception as error:  # vLLM refuses a model with errors of many types
        listed = getattr(error, "errors", None)  # pydantic's, whose own text is mostly its input
        return f"vLLM cannot serve it here ({listed()[0]['msg'] if listed else summarize(error)})"
    return ""


def chosen(request: Request, obstacle: str) -> tuple[str, str]:
    """The engine, given why vLLM cannot serve the model, and a remark on the choice."""
    if request.engine == "torch":
        return "torch", ""
    if request.crosses_dynamic_rope:
        obstacle = obstacle or "vLLM has no dynamic rotary scaling past the trained length"
    if request.engine == "vllm":
        # A glob's match is left to fail in its worker, so that the others go on.
        is_sure = obstacle == NO_VLLM or request.crosses_dynamic_rope
        if is_sure or (obstacle and not request.is_match):
            raise InputError(
                f"{request.name}: {obstacle}. Use --engine torch, or see the extra 'vllm'."
            )
        return "vllm", f"; {_LONG_ROPE}" if request.crosses_long_rope else ""
    if not request.may_use_vllm:
        obstacle = "it is GGUF" if request.is_gguf else "its options are torch's"
    elif request.crosses_long_rope and not engine_options.beyond_torch(request.options):
        obstacle = obstacle or _LONG_ROPE
    if not obstacle:
        return "vllm", ""
    _check_torch_options(request, f", and {obstacle}")
    return "torch", f", since {obstacle}"


def check_able(name: str, spec: EngineSpec, needs: Mapping[Ability, str]) -> None:
    """`needs` says who wants each ability."""
    declared = catalog.declaration(spec)
    for ability in needs.keys() - declared.abilities(spec):
        raise InputError(f"{name}: {needs[ability]} needs {ability.value}, which {declared.cure}")


def _check_torch_options(request: Request, why_torch: str = "") -> None:
    for key in engine_options.beyond_torch(request.options):
        cure = suggest(key, engine_options.TORCH - {key})
        raise InputError(
            f"{request.name}: the torch engine cannot honour the engine option {key!r}{why_torch}. "
            + (cure if cure.startswith("Did") else "Remove it, or use vLLM.")
        )
