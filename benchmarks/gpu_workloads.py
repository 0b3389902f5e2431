"""Work whose batches have many shapes, on a random Llama-3.2-1B in bfloat16, against a plain loop.

Run it as `python -m benchmarks.gpu_workloads`. Without a GPU the model and the work are shrunk,
which shows only that it runs.
"""

import importlib.util
import math
import sys
from functools import partial

import numpy as np

import ray_eval
from benchmarks.large_models import CONTEXT, ON_GPU, SHAPES, engine_loop, engine_of, random_llama
from benchmarks.peers import guide_loop, timed
from benchmarks.table import Table, check_alike
from ray_eval.engines.base import score_sharing
from ray_eval.engines.batches import without_cudnn_attention
from tests.support import reference, tiny

DOCUMENTS, QUESTIONS = (300, 200) if ON_GPU else (12, 8)
EXAMPLE_TOKENS = 400
TOLERANCE = 5e-3  # there are few tokens to average the rounding over


def uneven_texts(rng):
    lengths = rng.lognormal(5, 1, DOCUMENTS).clip(2, CONTEXT - 1).astype(int)
    return ["".join(map(chr, rng.integers(97, 123, length))) for length in lengths]


def questions(rng):
    """Each has the same examples, a text of its own, and four endings."""

    def drawn(least, most):
        return rng.integers(256, size=rng.integers(least, most + 1)).tolist()

    examples, windows = drawn(EXAMPLE_TOKENS, EXAMPLE_TOKENS), []
    for _ in range(QUESTIONS):
        context = examples + drawn(20, 100)
        windows += [(context + ending, len(ending)) for ending in (drawn(1, 20) for _ in range(4))]
    return windows


def measure():
    """Each workload is timed on its first pass, since a job meets each shape for the first time."""
    rng, tokenizer = np.random.default_rng(0), tiny.byte_tokenizer("eos")
    model = random_llama(*SHAPES["Llama-3.2-1B"])
    engine = engine_of(model, shares_prefixes=True)
    if "shared prefixes" not in engine.fast_paths:
        sys.exit("The torch engine's check of shared prefixes failed.")

    def windows_of(texts):
        return reference.windows("sliding", texts, tokenizer, CONTEXT)

    uneven, task = windows_of(uneven_texts(rng)), questions(rng)
    workloads = {
        "Text of uneven length": (uneven, partial(engine_loop, engine, uneven)),
        "Shared prefixes": (task, partial(engine_loop, engine, task, score_sharing)),
    }
    if importlib.util.find_spec("polars") and importlib.util.find_spec("pydantic"):
        texts = uneven_texts(rng)
        protocol = {"name": "sliding", "context": CONTEXT}
        evaluator = ray_eval.Evaluator({"source": texts, "name": "val"}, tokenizer, protocol)
        workloads["The Evaluator"] = windows_of(texts), lambda: evaluator(model)["ppl"][0]

    guide_loop(model, uneven[:2])
    table = Table("workload", "seconds", "Transformers guide", "difference in loss")
    for name, (windows, ours) in workloads.items():
        ppl, seconds = timed(ours)
        with without_cudnn_attention():  # which would slow the plain loop down too
            expected, plain_seconds = timed(guide_loop, model, windows)
        check_alike(name, [ppl, expected], TOLERANCE)
        difference = abs(math.log(ppl / expected))
        table.add(name, f"{seconds:.2f}", f"{plain_seconds:.2f}", f"{difference:.1e}")
    return table


if __name__ == "__main__":
    print(measure())
