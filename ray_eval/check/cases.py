"""The models that are checked, the windows that they score, and how an outcome is judged."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_eval.core.errors import is_out_of_memory, summarize
from ray_eval.engines.base import Window

FLOAT32_LIMIT = 1e-3  # nats
TIMES_PLAIN = 3  # with rounding, the limit is this many times the plain pass's own error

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
_TINY_LENGTHS = (257, 200, 40, 40, 3)
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {"sliding_window": 64, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 5.0},
}
_TOO_LITTLE_MEMORY = re.compile("available (KV cache )?memory|Free memory")


@dataclass(frozen=True)
class Subject:
    """Describes a model to check."""

    name: str
    reference: str
    """Is the reference of the gate that is tried. It is loaded first, and `model` is swapped in."""
    model: str
    vocabulary: int
    lengths: tuple[int, ...]
    revision: str | None = None
    trust_remote_code: bool = False
    attention_heads: int = 2
    shares_prefixes: bool = False
    """Is true if each window takes its context from the first, as a question's choices do."""

    @property
    def is_tiny(self) -> bool:
        return self.reference != self.model

    @property
    def windows(self) -> list[Window]:
        """Draws random ids. As in `sliding`, half of each window but the first is only context."""
        rng = np.random.default_rng(0)
        windows: list[Window] = []
        for number, length in enumerate(self.lengths):
            context = length // 2 if number > 0 else 0
            ids = rng.integers(self.vocabulary, size=length)
            if self.shares_prefixes and windows:
                ids[:context] = windows[0].ids[:context]
            windows.append(Window(ids, np.arange(length) > context))
        return windows


def save_tiny(folder: Path, architectures: Iterable[str] = _ARCHITECTURES) -> list[Subject]:
    """Saves two sets of random weights for each architecture, which differ as if quantized."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    subjects = []
    for name in architectures:
        reference = str(folder / f"{name}-reference")
        candidate = str(folder / name)
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **_TINY, **_ARCHITECTURES[name])
        model = AutoModelForCausalLM.from_config(config)
        model.save_pretrained(reference)
        for weight in model.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        model.save_pretrained(candidate)
        subjects.append(
            Subject(f"tiny {name}", reference, candidate, config.vocab_size, _TINY_LENGTHS)
        )
    return subjects


@dataclass(frozen=True)
class Outcome:
    """Holds what came of trying one path through an engine."""

    path: str
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Has an entry for each target, under the names that the plain pass uses."""
    seconds: float | None = None
    peak_bytes: int | None = None
    fast_paths: tuple[str, ...] = ()
    status: str | None = None
    """Is `skipped` or `failed` if there are no values."""
    remark: str | None = None


class Trial(NamedTuple):
    """Holds an engine's outcomes for one model, with the plain passes that they are judged by."""

    subject: Subject
    hardware: str
    yardstick: str
    """Names what made the plain passes."""
    exact: Outcome
    rounded: Outcome
    outcomes: list[Outcome]


def outcome_of_error(path: str, error: BaseException) -> Outcome:
    message = summarize(error)
    is_too_large = is_out_of_memory(error) or _TOO_LITTLE_MEMORY.search(message)
    return Outcome(path, status="skipped" if is_too_large else "failed", remark=message)


def judge(found: Outcome, exact: Outcome, rounded: Outcome) -> dict[str, Any]:
    """Judges an outcome by the value that is nearest its limit.

    `exact` is the plain pass in float32, and `rounded` is one that rounds as the engine may.
    """
    if not found.values:
        return {"status": found.status}

    def difference(outcome: Outcome, name: str) -> float:
        gaps = outcome.values[name].astype(float) - exact.values[name]
        root_mean_square = float(np.sqrt(np.mean(gaps**2)))
        return np.inf if np.isnan(root_mean_square) else root_mean_square

    def limit(name: str) -> float:
        return max(FLOAT32_LIMIT, TIMES_PLAIN * difference(rounded, name))

    if not np.isfinite(limit("logprob")):
        return {"status": "skipped", "remark": "Transformers overflows in this dtype too"}
    worst = max(found.values, key=lambda name: difference(found, name) / limit(name))
    return {
        "measure": worst,
        "difference": difference(found, worst),
        "limit": limit(worst),
        "status": "ok" if difference(found, worst) <= limit(worst) else "mismatch",
    }
