"""Estimates the least memory that a model needs, from its config."""

from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.sources import size_on_disk
from ray_eval.steps.evaluation import Evaluation


def memory_bytes(evaluation: Evaluation) -> int:
    """Returns the size of the weights, and of the keys and values of one window."""
    checkpoint = evaluation.checkpoint
    if checkpoint.own:
        return checkpoint.own.weight_bytes
    config = checkpoint.config

    def number(*keys: str, default: int) -> int:
        for key in keys:
            value = config.get(key)
            if isinstance(value, int) and value > 0:
                return value
        return default

    width = checkpoint.width
    layers = number("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    heads = number("num_attention_heads", "n_head", "n_heads", default=1)
    head_size = number("head_dim", default=width // heads)
    key_size = head_size * number("num_key_value_heads", default=heads)
    inner = number("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=1)

    attention = 2 * width * (head_size * heads + key_size)
    mlp = _mlp_matrices(checkpoint) * width * inner * experts
    tables = 1 if config.get("tie_word_embeddings", True) else 2
    parameters = layers * (attention + mlp) + tables * width * (checkpoint.vocabulary or 0)

    item_size = 4 if evaluation.dtype == "float32" else 2
    weights = parameters * item_size
    if config.get("quantization_config") and not checkpoint.is_gguf:  # they stay packed
        weights = size_on_disk(checkpoint.weights) or weights
    return weights + 2 * layers * key_size * evaluation.windowing.size * item_size


def _mlp_matrices(checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    is_gemma = "gemma" in str(config.get("model_type"))
    is_gated = is_gemma or config.get("hidden_act") in ("silu", "swish")
    return 3 if is_gated else 2
