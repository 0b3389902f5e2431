"""The memory that a model needs at the least, from its config."""

from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.sources import size_on_disk
from ray_eval.steps.evaluation import Evaluation


def memory_bytes(evaluation: Evaluation) -> int:
    """Its weights, and the keys and values of one window."""
    checkpoint, each = evaluation.checkpoint, 4 if evaluation.dtype == "float32" else 2
    if checkpoint.own:
        return checkpoint.own.weight_bytes

    def number(*keys: str, default: int) -> int:
        values = map(checkpoint.config.get, keys)
        return next((one for one in values if isinstance(one, int) and one > 0), default)

    width = checkpoint.width
    layers = number("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    heads = number("num_attention_heads", "n_head", "n_heads", default=1)
    head = number("head_dim", default=width // heads)
    keys = head * number("num_key_value_heads", default=heads)
    inner = number("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=1)
    layer = (
        2 * width * (head * heads + keys) + (2 + _is_gated(checkpoint)) * width * inner * experts
    )
    tables = 1 if checkpoint.config.get("tie_word_embeddings", True) else 2
    parameters = layers * layer + tables * width * (checkpoint.vocabulary or 0)
    is_packed = checkpoint.config.get("quantization_config") and not checkpoint.is_gguf
    weights = (size_on_disk(checkpoint.weights) if is_packed else None) or parameters * each
    return weights + 2 * layers * keys * evaluation.windowing.size * each


def _is_gated(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return config.get("hidden_act") in ("silu", "swish") or "gemma" in str(config.get("model_type"))
