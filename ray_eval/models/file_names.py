"""Tells the parts of a checkpoint by their files' names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ray_eval.spec.job import Model

ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"
METADATA = ".metadata"
"""The file that torch writes last into a distributed checkpoint."""
TENSOR_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")

# These patterns decide what a folder's fingerprint covers, so changing one changes results' ids.
CONFIG_AND_CODE = ("config.json", "*.py")
WEIGHTS = (
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.index.json",
    "*quant*.json",
    "adapter_*",
    "params.json",  # vLLM reads it in place of config.json for weights in Mistral's own format
)
VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER = (*VOCABULARY, "tokenizer*", "merges.txt", "*_tokens*.json", "chat_template*")
TRAINER_STATE = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_state_dict(name: str) -> bool:
    return name.endswith(TENSOR_ENDINGS) and not matches(name, (*TRAINER_STATE, "adapter_*"))


def state_files(model: Model, names: Collection[str]) -> list[str]:
    """Picks the files of a state dict or distributed checkpoint from those of a folder.

    An adapter has none, and neither has a model in Transformers' format.
    """
    state_dicts = [name for name in names if is_state_dict(name)]
    shards = [name for name in names if name.endswith(".distcp")]
    is_adapter = any(name.startswith("adapter_") for name in names)
    if is_adapter or (state_dicts and not model.base):
        return []
    if shards:
        return [*shards, METADATA] if METADATA in names else shards
    safetensors = [name for name in state_dicts if name.endswith(".safetensors")]
    return safetensors or state_dicts


def lacks_metadata(names: list[str]) -> bool:
    """Returns whether these `state_files` are of a distributed checkpoint that is unfinished."""
    return names[0].endswith(".distcp") and METADATA not in names
