"""Tiny models of many kinds, and windows for an engine to score."""

import numpy as np

from ray_eval.engines.base import Window

LARGE_LOGITS = {"initializer_range": 1.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 28,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "qwen2": {},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4},
    "mamba": {},
    "phi": {},  # its head has a bias
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 28},
    "gemma2": {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 2.0, **LARGE_LOGITS},
    "granite": {"logits_scaling": 8.0, **LARGE_LOGITS},
    "cohere": {"logit_scale": 0.25, **LARGE_LOGITS},
}


def random_windows(lengths=(2, 9, 10, 27, 31, 32, 33)):
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 256, n).tolist(), int(rng.integers(1, n))) for n in lengths]


def losses_of(engine, windows):
    given = [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in windows]
    return -np.concatenate([scores["logprob"] for scores in engine.score(given)])
