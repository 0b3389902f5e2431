"""Tells the parts of a checkpoint by their files' names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ray_eval.spec.job import Model

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
CHAT_TEMPLATES = "additional_chat_templates"
METADATA = ".metadata"
"""The file that torch writes last into a distributed checkpoint."""
WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
"""Transformers saves a model under one of these names, beside its config."""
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
# The state of DeepSpeed, verl, OLMo, nanochat, Megatron, torchtune and FSDP's ranks.
OPTIMIZER_STATE = (
    "optim[._-]*",
    "*_optim_states.pt",
    "rank*optim*",
    "distrib_optim.pt",
    "extra_state_*",
    "recipe_state.pt",
)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_state_dict(name: str) -> bool:
    return name.endswith(TENSOR_ENDINGS) and not matches(name, (*TRAINER_STATE, "adapter_*"))


def without_optimizers(names: list[str]) -> list[str]:
    """Leaves out the files of optimizer state, unless the weights can only be in those."""
    return [name for name in names if not matches(name, OPTIMIZER_STATE)] or names


def state_files(model: Model, names: Collection[str]) -> list[str]:
    """Picks the files of a state dict or distributed checkpoint from those of a folder.

    An adapter has none, and neither has a model in Transformers' format.
    """
    state_dicts = [name for name in names if is_state_dict(name)]
    weights = without_optimizers(state_dicts)
    # A single optimizer file stays listed, so that stored fingerprints hold. The loader skips it.
    if len(state_dicts) > len(weights) + 1:
        state_dicts = weights
    shards = [name for name in names if name.endswith(".distcp")]
    is_adapter = any(name.startswith("adapter_") for name in names)
    has_weights = not all(matches(name, OPTIMIZER_STATE) for name in state_dicts)
    if is_adapter or (has_weights and not model.base):
        return []
    if shards:
        return [*shards, METADATA] if METADATA in names else shards
    if any(name.endswith(".safetensors") for name in weights):
        return [name for name in state_dicts if name.endswith(".safetensors")]
    return state_dicts


def lacks_metadata(names: list[str]) -> bool:
    """Returns whether these `state_files` are of a distributed checkpoint that is unfinished."""
    return names[0].endswith(".distcp") and METADATA not in names
