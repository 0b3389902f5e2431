"""The catalogue of engines, and the engine options that mean the same on all of them."""

import math
from collections.abc import Mapping
from typing import Any

SERVER = "server"
"""The name of the engine, and of the format, of a model that is a URL."""

# Each engine's name in a job, and the module that has its DECLARATION. `auto` tries them in order.
CATALOG = {
    "vllm": "ray_eval.engines.vllm",
    "llama-cpp": "ray_eval.engines.llama_cpp",
    "torch": "ray_eval.engines.torch",
    SERVER: "ray_eval.engines.server",
}

WIDTHS = ("tensor_parallel_size", "pipeline_parallel_size")
_COUNTS = (*WIDTHS, "max_num_batched_tokens", "max_num_seqs")
_REFUSED = {
    **dict.fromkeys(
        ["dtype", "model", "revision", "tokenizer", "trust_remote_code"],
        "it has a key of its own in the job",
    ),
    "hf_token": "options are stored with the results, so a token belongs in HF_TOKEN",
}


def check_engine_name(name: str) -> str:
    known = ["auto", *CATALOG]
    if name not in known:
        others = ", ".join(map(repr, known[:-1]))
        raise ValueError(f"there is no engine {name!r}. Use {others} or {known[-1]!r}.")
    return name


def fault(options: Mapping[str, Any]) -> str | None:
    """Says what is wrong with the options, whichever engine gets them."""
    for key, value in options.items():
        if key in _REFUSED:
            return f"the engine option {key!r} is refused: {_REFUSED[key]}. Remove it."
        if key in _COUNTS and (type(value) is not int or value < 1):
            return f"the engine option {key!r} must be a whole number, 1 or more."
    share = options.get("gpu_memory_utilization", 1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        return "the engine option 'gpu_memory_utilization' must be a share, such as 0.8."
    return None


def width(options: Mapping[str, Any]) -> int:
    """Returns the number of devices that one engine takes."""
    return math.prod(int(options.get(key, 1)) for key in WIDTHS)


def stretches_rope(options: Mapping[str, Any]) -> bool:
    """Says whether a job may ask for a longer context than the model was trained on."""
    scale = options.get("rope_freq_scale", 1)
    return "rope_freq_base" in options or (isinstance(scale, float) and scale < 1)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_server(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))
