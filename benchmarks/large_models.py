"""The torch engine on random weights in the shapes of large Llamas, in bfloat16.

Needs only torch and Transformers: `python -m benchmarks.large_models`. The 8B needs a GPU of 40 GB,
since both sides hold a copy. Without a GPU the shapes are shrunk, which shows only that it runs.
"""

import math
import statistics
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import arithmetic
from benchmarks.peers import guide_loop, strided, timed
from benchmarks.table import Table, alternated, check_alike, spread
from ray_eval.engines.base import EngineSpec, Window
from ray_eval.engines.catalog import load_engine

ON_GPU = torch.cuda.is_available()
DEVICE, SHRINK, WINDOWS = ("cuda", 1, 128) if ON_GPU else ("cpu", 16, 2)
CONTEXT, STRIDE = 1024, 512
TOLERANCE = 1e-3  # in bfloat16, the size of a batch moves the fourth digit
SHAPES = {"Llama-3.2-1B": (2048, 8192, 16, True), "Llama-3-8B": (4096, 14336, 32, False)}


def random_llama(width, inner, layers, is_tied):
    config = LlamaConfig(
        vocab_size=128_256 // SHRINK,
        hidden_size=width // SHRINK,
        intermediate_size=inner // SHRINK,
        num_hidden_layers=layers // SHRINK,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=is_tied,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def engine_of(model, **more):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        device, threads = "gpu" if ON_GPU else "cpu", torch.get_num_threads()
        return load_engine(
            EngineSpec("torch", folder, "bfloat16", device, CONTEXT, threads=threads, **more)
        )


def engine_loop(engine, windows, score=lambda engine, given: engine.score(given)):
    given = [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in windows]
    logprobs = np.concatenate([scores["logprob"] for scores in score(engine, given)])
    return math.exp(-logprobs.mean(dtype=float))


def race(name, rounds):
    """For each round, our speed over the guide's and over the best matrix product's."""
    model = random_llama(*SHAPES[name])
    config, engine = model.config, engine_of(model)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(WINDOWS + 1) * STRIDE)
    windows = list(strided(ids.tolist(), CONTEXT, STRIDE))
    body = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    mlp = 3 * config.hidden_size * config.intermediate_size
    shape = body, mlp, config.num_hidden_layers, config.hidden_size, config.vocab_size
    needed = arithmetic.flops(*shape, len(windows), CONTEXT - 1, len(ids) - 1)
    side = 8192 // SHRINK
    shapes = [(side, side, side), (2 * side, config.hidden_size, config.intermediate_size)]

    sides = (guide_loop, model), (engine_loop, engine)
    for loop, scorer in sides:
        loop(scorer, windows[:16])
    for number in range(rounds):
        turns = {loop: timed(loop, scorer, windows) for loop, scorer in alternated(number, *sides)}
        check_alike(name, [ppl for ppl, _ in turns.values()], TOLERANCE)
        seconds = turns[engine_loop][1]
        rate = arithmetic.best_matrix_rate(shapes, torch.bfloat16, DEVICE)
        yield turns[guide_loop][1] / seconds, needed / seconds / rate


def measure(rounds=3):
    table = Table("shape", "against", "ratio", "target")
    goals = [(0, "Transformers guide", 2.0), (1, "The best matrix product", 0.6)]
    for name, (column, against, target) in zip(SHAPES, goals, strict=True):
        ratios = [figures[column] for figures in race(name, rounds)]
        if ON_GPU:
            where = f"{name} on {torch.cuda.get_device_name()}"
            verdict = table.verdict(str(target), statistics.median(ratios) >= target)
        else:
            where, verdict = f"{name}, shrunk {SHRINK} times, on the CPU", "none"
        table.add(where, against, spread(ratios), verdict)
    return table


if __name__ == "__main__":
    print(measured := measure())
    sys.exit(f"{measured.misses} target(s) missed." if measured.misses else 0)
