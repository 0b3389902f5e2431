"""Questions that share prefixes, and their scores from an engine. They need no job's libraries."""

import gc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from ray_eval.engines.base import Window, score_sharing
from ray_eval.engines.catalog import load_engine

LIMIT = 160


def questions(shots=70):
    """Few tokens, so that endings repeat, contain each other and part at every place."""
    rng = np.random.default_rng(0)
    examples, windows = rng.integers(256, size=shots).tolist(), []
    for _ in range(30):
        context = examples + rng.integers(256, size=rng.integers(1, 40)).tolist()
        endings = (rng.integers(3, size=rng.integers(1, 6)).tolist() for _ in range(4))
        windows += [(context + ending, len(ending)) for ending in endings]
    return windows


def shared(spec, windows):
    """Also the tokens that were fed, as a share of what the windows have."""
    gc.collect()
    engine, fed = load_engine(replace(spec, shares_prefixes=True)), []
    given = [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in windows]
    score_sharing(engine, given)  # the first call also tries rows of this length
    embed = torch.nn.functional.embedding

    def counted(ids, weight, *more):
        fed.append(ids.numel() * (len(weight) >= 258))
        return embed(ids, weight, *more)

    with patch("torch.nn.functional.embedding", counted):
        losses = -np.concatenate([one["logprob"] for one in score_sharing(engine, given)])
    return (
        losses,
        "shared prefixes" in engine.fast_paths,
        sum(fed) / sum(len(w) - 1 for w, _ in windows),
    )
