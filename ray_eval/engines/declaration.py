"""What an engine says of itself before any of its libraries are imported."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_eval.core.errors import suggest
from ray_eval.engines.base import Ability, Engine, EngineSpec
from ray_eval.engines.hardware import Device
from ray_eval.spec import engine_options

FORMATS = {
    "transformers": "models in Transformers' format",
    "gguf": "GGUF files",
    "module": "a factory's module",
    "server": "servers",
}
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")


@dataclass(frozen=True)
class Request:
    """Holds what a job asks for one model, and the facts about the model that bear on that."""

    name: str
    engine: str
    """May be `auto`."""
    options: Mapping[str, Any]
    format: str | None = "transformers"
    """Is a key of FORMATS, or None while the model's files have not been found."""
    dtype: str = "auto"
    is_match: bool = False
    """Is true if a glob found the model."""
    config: Mapping[str, Any] = field(default_factory=dict)
    own_dtype: str = "float32"
    quantization: str | None = None
    crosses_long_rope: bool = False
    crosses_dynamic_rope: bool = False


class Refusal(NamedTuple):
    reason: str
    cure: str
    is_misspelt: bool = False


class Declaration:
    """Each engine subclasses this. The defaults describe one that gives only log-probs."""

    name: str
    """Is its key in the catalogue."""
    libraries: Mapping[str, tuple[str, ...]] = {}
    """Names each library that it needs, with the distributions that may provide it."""
    formats: Collection[str] = ("transformers",)
    devices: Collection[str] = ("cpu", "gpu")

    options: Collection[str] | None = ()
    """Names the options that it takes. With None it takes any, and `probe` checks their names."""
    neutral_options: Collection[str] = ()
    """These cannot change a result, so they are left out of its id."""
    small_options: Mapping[str, Any] = {}
    """`ray-eval check` loads its tiny models with these."""
    width_option: str | None = None
    """`ray-eval check` sets this to spread a model over several GPUs."""
    option_cure = "Remove it."
    obstacle_cure = "Use another engine, with --engine."
    ability_cure = "this engine does not give. Use another engine."
    """Ends the sentence "A gate needs the model's hidden states, which …"."""

    keeps_file_types = False
    """Is true if the weights stay as their file has them, whatever the dtype."""
    tokenizes_gguf = False
    """Is true if a GGUF file's text is tokenized by llama.cpp, and not through Transformers."""
    has_probe = False
    is_rebuilt_in_place = False
    """Is true if users change its build under one version, so that an obstacle is asked again."""
    has_ranks = False
    """Is true if it runs a process for each GPU of a model. Those may be on different nodes."""
    swaps_architectures = False
    """Is true if `swap` takes weights of any shape."""
    wants_own_process = False
    """Is true if importing it changes the process for good."""

    @property
    def title(self) -> str:
        return f"the {self.name} engine"

    def import_engine(self, spec: EngineSpec) -> Callable[[EngineSpec], Engine]:
        """Imports its libraries, and returns the class that loads a model."""
        raise NotImplementedError

    def abilities(self, spec: EngineSpec) -> Collection[Ability]:
        return ()

    def refusal(self, request: Request) -> Refusal | None:
        """Says why it cannot do as the job asks, on any machine."""
        if request.format and request.format not in self.formats:
            reason = f"{self.title} does not take {FORMATS[request.format]}"
            return Refusal(
                reason, "Use the engine auto. --candidate-engine is for a gate's candidates alone."
            )
        for key in request.options:
            if self.options is not None and key not in self.options:
                return self.refuse_option(key)
        return None

    def refuse_option(self, key: str) -> Refusal:
        hint = suggest(key, set(self.options or ()) - {key})
        reason = f"{self.title} cannot honour the engine option {key!r}"
        is_misspelt = hint.startswith("Did you mean")
        return Refusal(reason, hint if is_misspelt else self.option_cure, is_misspelt)

    def caveat(self, request: Request) -> str:
        """Says why `auto` should prefer another engine, though this one would run."""
        return ""

    def probe(self, name: str, spec: EngineSpec) -> str:
        """Asks its libraries why they cannot run the model here. It needs `has_probe`.

        It gets the config without the weights. The answer is remembered for each architecture.
        """
        return ""

    def auto_dtype(self, request: Request, device: Device) -> str:
        """Returns float32 on a CPU, and on a GPU the model's own dtype if that will run."""
        if device.kind == "cpu":
            return "float32"
        usable = []
        if device.has_bfloat16:
            usable.append("bfloat16")
        if request.config.get("model_type") not in _OVERFLOW_IN_FLOAT16:
            usable.append("float16")
        if request.own_dtype in usable:
            return request.own_dtype
        if request.own_dtype == "float32" and request.quantization in (None, "gguf"):
            return "float32"
        # Quantized kernels take only 16 bits, and some of GPTQ's and AWQ's only float16.
        if request.quantization in ("gptq", "awq") and "float16" in usable:
            return "float16"
        return usable[0] if usable else "float32"

    def options_on(self, device: Device, options: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the options that the device implies, if they can change a result."""
        return dict(options)

    def builds_in(self, method: str) -> set[str]:
        """Returns the builds that a result's `method` names, if its version does not tell them."""
        return set()

    def cache_name(self, options: Mapping[str, Any]) -> str:
        """Names the type of its KV cache, unless that is the default."""
        return ""

    def state_dtype(self, dtype: str, config: Mapping[str, Any]) -> str:
        """Returns the type of the head and the hidden states that a gate's reference stores."""
        return dtype

    def cache_bytes(self, dtype: str, options: Mapping[str, Any]) -> tuple[float, float] | None:
        """Returns the bytes that a KV cache takes for a key's entry and a value's, if known."""
        size = 4 if dtype == "float32" else 2
        return size, size

    def significant_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that can change a result."""
        unit_widths = [key for key in engine_options.WIDTHS if options.get(key) == 1]
        neutral = {*self.neutral_options, *unit_widths}
        return {key: value for key, value in options.items() if key not in neutral}

    def asks_to_span_nodes(self, options: Mapping[str, Any]) -> bool:
        return False
