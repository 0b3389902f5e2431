"""Asks the installed build of llama.cpp what it is, and what it can run. This runs in the child."""

import re

import llama_cpp

from ray_eval.core import libllama
from ray_eval.core.errors import EvaluationError
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.llama_cpp import options, private

_NAME = f"llama-cpp-python {llama_cpp.__version__}"


class Probe:
    def obstacle_to_settings(self, spec: EngineSpec) -> str:
        return obstacle_to(spec)

    def obstacle_to_architecture(self, path: str) -> str:
        try:
            libllama.load_model(path, vocab_only=True)
        except EvaluationError as error:
            unknown = re.search("unknown model architecture: ('.*')", str(error))
            if not unknown:
                raise
            return f"{_NAME} lacks the architecture {unknown[1]}"
        return ""


def obstacle_to(spec: EngineSpec) -> str:
    """Says which of the job's settings this build cannot honour."""
    values = options.with_defaults(spec.options)
    for name in values["cache_type_k"], values["cache_type_v"]:
        if private.type_code(name) is None:
            return f"{_NAME} lacks the cache type {name}"
    if gpu_layers(spec) and not llama_cpp.llama_supports_gpu_offload():
        cure = "--device cpu" if spec.device == "gpu" else "n_gpu_layers: 0"
        return f"{_NAME} was built without a GPU back end, and so needs {cure}"
    return ""


def gpu_layers(spec: EngineSpec) -> int:
    return int(options.on_device(spec.device, spec.options).get("n_gpu_layers", 0))


def description() -> str:
    """Names the commit, the back ends and the processor's features, which decide the rounding."""
    features = re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode())
    back_ends = " and ".join(private.back_ends())
    return f"llama.cpp {private.commit()} for {back_ends} ({' '.join(features)})"
