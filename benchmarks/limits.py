"""The memory of long windows, and the time of commands that score nothing."""

import ctypes
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.peers import timed
from benchmarks.table import Table
from ray_eval.engines.base import EngineSpec, Window
from ray_eval.engines.catalog import load_engine

ON_GPU = torch.cuda.is_available()


def megabytes(peak):
    if ON_GPU:
        return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)() / 1e6
    field = "VmHWM" if peak else "VmRSS"
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def memory_of_a_window(engine, vocabulary, length):
    """With the engine loaded, and at the peak of scoring. The model's body is tiny."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=vocabulary, max_position_embeddings=length, num_hidden_layers=1, **shape
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        device, threads = "gpu" if ON_GPU else "cpu", torch.get_num_threads()
        options = {"kv_cache_memory_bytes": 2**28} if engine == "vllm" else {}
        spec = EngineSpec(engine, folder, "float32", device, length, vocabulary, None, threads)
        loaded = load_engine(EngineSpec(**vars(spec) | {"options": options}))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # else scoring hides in heap that loading has freed
        Path("/proc/self/clear_refs").write_text("5")
    before = megabytes(peak=False)
    ids = np.random.default_rng(0).integers(vocabulary, size=length)
    (scores,) = loaded.score([Window(ids, np.arange(length) > 0)])
    assert np.isfinite(scores["logprob"]).sum() == length - 1
    return before, megabytes(peak=True)


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds_of(*arguments):
    """The median of five runs, after one that is not counted."""

    def run():
        command = Path(sys.executable).with_name("ray-eval")
        subprocess.run([command, *arguments], check=True, capture_output=True)

    return statistics.median([timed(run)[1] for _ in range(6)][1:])


def measure():
    table = Table("measure", "value", "at most")

    def add(name, value, unit, most):
        shown = f"{value:,.0f}" if unit == "MB" else f"{value:.2f}"
        table.add(name, f"{shown} {unit}", table.verdict(f"{most:,} {unit}", value <= most))

    for engine in "torch", "vllm":
        before, peak = in_own_process(memory_of_a_window, engine, 150_000, 8192)
        add(f"Scoring 8,192 tokens over 150,000 entries, {engine}", peak - before, "MB", 300)
        _, peak = in_own_process(memory_of_a_window, engine, 1000, 131_072)
        add(f"The whole process, for a window of 131,072, {engine}", peak, "MB", 4000)
    add("`ray-eval --help`", seconds_of("--help"), "s", 0.3)
    with tempfile.TemporaryDirectory() as out:
        job = Path(__file__).parents[1] / "jobs" / "demo.yaml"
        add("The demo, once it is stored", seconds_of("run", job, "--out", out), "s", 3)
    return table


if __name__ == "__main__":
    print(measure())
