"""The models that are checked, and the windows that they score."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ray_eval.engines.base import Window

_TINY = {
    "vocab_size": 5000,  # several tiles
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # so that each prediction depends on its context
}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {"sliding_window": 64, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 5.0},
}


@dataclass(frozen=True)
class Subject:
    name: str
    reference: str
    """Of the gate that is tried. It is loaded first, and `model` is swapped in."""
    model: str
    vocabulary: int
    lengths: tuple[int, ...]
    revision: str | None = None
    trust_remote_code: bool = False
    heads: int = 2
    """Of attention. Tensor parallelism must divide them."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_tiny(self) -> bool:
        return self.reference != self.model

    @property
    def windows(self) -> list[Window]:
        """Random ids. As in a sliding window, the first half of all but one is only context."""
        rng = np.random.default_rng(0)
        return [
            Window(
                rng.integers(self.vocabulary, size=size), np.arange(size) > bool(n) * (size // 2)
            )
            for n, size in enumerate(self.lengths)
        ]


def save_tiny(folder: Path) -> list[Subject]:
    """Two sets of random weights for each architecture, which differ as after quantizing."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    subjects = []
    for name, settings in _ARCHITECTURES.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **_TINY | settings))
        model.save_pretrained(first := str(folder / f"{name}-reference"))
        for weight in model.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        model.save_pretrained(second := str(folder / name))
        # A window is then prefilled in several chunks, and a card that others use will do.
        options: dict[str, Any] = {"max_num_batched_tokens": 128, "kv_cache_memory_bytes": 2**26}
        options["gpu_memory_utilization"] = 0.2
        shape = model.config.vocab_size, (257, 200, 40, 40, 3)
        subjects.append(Subject(f"tiny {name}", first, second, *shape, options=options))
    return subjects
