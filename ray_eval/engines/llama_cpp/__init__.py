"""The llama.cpp engine runs a GGUF file on the kernels and the KV cache that it will ship with."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray_eval.engines.base import Ability, Engine, EngineSpec
from ray_eval.engines.declaration import Declaration, Refusal, Request
from ray_eval.engines.gguf_header import StoredTensor
from ray_eval.engines.hardware import Device
from ray_eval.engines.llama_cpp import options as own_options

_WIDE_TYPES = {0: "float32", 30: "bfloat16"}  # by ggml's codes


class LlamaCpp(Declaration):
    name = "llama-cpp"
    libraries: Mapping[str, tuple[str, ...]] = {"llama-cpp-python": ("llama-cpp-python",)}
    formats = ("gguf",)
    options = own_options.NAMES
    obstacle_cure = "Change the job, or install another build of llama-cpp-python."
    keeps_file_types = True
    tokenizes_gguf = True
    has_probe = True
    is_rebuilt_in_place = True
    swaps_architectures = True

    @property
    def title(self) -> str:
        return "llama.cpp"

    def import_engine(self, spec: EngineSpec) -> Callable[[EngineSpec], Engine]:
        from ray_eval.engines.llama_cpp.engine import LlamaCppEngine

        return LlamaCppEngine

    def abilities(self, spec: EngineSpec) -> Collection[Ability]:
        return [Ability.LOGITS, Ability.STATES]

    def refusal(self, request: Request) -> Refusal | None:
        refusal = super().refusal(request)
        if refusal:
            return refusal
        if request.dtype not in ("auto", "float32"):
            reason = f"llama.cpp keeps a file's own types, and cannot compute in {request.dtype}"
            return Refusal(reason, "Remove the dtype, or set it on the other models only.")
        fault = own_options.fault(request.options, request.config.get("rope_scaling_type"))
        return Refusal(*fault) if fault else None

    def probe(self, name: str, spec: EngineSpec) -> str:
        from ray_eval.engines.llama_cpp.process import obstacle

        return obstacle(spec)

    def auto_dtype(self, request: Request, device: Device) -> str:
        return "float32"  # between its kernels, whatever the weights are

    def options_on(self, device: Device, options: Mapping[str, Any]) -> dict[str, Any]:
        """A GPU has other kernels, so its results must have other ids."""
        return own_options.on_device(device.kind, options)

    def builds_in(self, method: str) -> set[str]:
        return {one.partition(", n_ubatch")[0] for one in method.split("; ")}

    def cache_name(self, options: Mapping[str, Any]) -> str:
        given = own_options.with_defaults(options)
        keys, values = given["cache_type_k"], given["cache_type_v"]
        if keys != values:
            return f"{keys} K and {values} V"
        return "" if keys == own_options.DEFAULTS["cache_type_k"] else str(keys)

    def state_dtype(self, dtype: str, config: Mapping[str, Any]) -> str:
        return str(config["head_dtype"])

    def cache_bytes(self, dtype: str, options: Mapping[str, Any]) -> tuple[float, float]:
        values = own_options.with_defaults(options)
        sizes = own_options.CACHE_TYPES
        return sizes[values["cache_type_k"]], sizes[values["cache_type_v"]]

    def significant_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A default that is spelled out changes nothing."""
        values = own_options.with_defaults(options)
        return {key: v for key, v in values.items() if v != own_options.DEFAULTS.get(key)}


def head_tensor(tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    return tensors.get("output.weight") or tensors.get("token_embd.weight")


def head_dtype(head: StoredTensor | None) -> str:
    """Returns the type in which a gate keeps this head and its states. A quantized one takes 16."""
    return _WIDE_TYPES.get(head.kind, "float16") if head else "float32"


DECLARATION = LlamaCpp()
