"""What a gate costs on torch, beside a plain run and llama.cpp's."""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import ray_eval
from benchmarks.gguf_file import SMOL, write_quantized
from benchmarks.table import Table, alternated, check_alike, spread
from ray_eval.core.progress import Progress

CONTEXT, WINDOWS = 512, 16


def ours(function, job):
    """Its one row, and the seconds from the worker's being loaded until the tables are written."""
    loaded, ended = [], []
    with (
        patch.object(Progress, "start_clock", lambda _: loaded.append(time.time())),
        patch.object(Progress, "summarize", lambda _: ended.append(time.time())),
    ):
        (row,) = function(job).iter_rows(named=True)
    return row, ended[0] - loaded[-1]


def llama_perplexity(llama_cpp, *arguments):
    """The mean KLD, if it gives one, and the seconds from its first window."""
    threads = len(os.sched_getaffinity(0))
    command = [llama_cpp / "llama-perplexity", "-t", threads, "-c", CONTEXT, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    kld = None
    with subprocess.Popen([*map(str, command), "--chunks", str(WINDOWS)], **pipes) as process:
        for line in process.stdout:
            if re.search(r"(computing|calculating perplexity) over", line):
                began = time.perf_counter()
            if found := re.search(r"Mean\s+KLD:\s+([\d.]+)", line):
                kld = float(found[1])
    assert process.returncode == 0
    return kld, time.perf_counter() - began


def measure(corpora, llama_cpp, rounds, scratch):
    files = write_quantized(SMOL, scratch, llama_cpp)
    text, logits, stored = corpora / "wiki.test.raw", scratch / "logits", scratch / "stored"
    job = {
        "models": files["Q4_0"],
        "corpora": text,
        "protocols": {"name": "llama-cpp", "context": CONTEXT, "max_windows": WINDOWS},
        "engine": "torch",
        "device": "cpu",
        "workers": 1,
    }
    gate = job | {"gate": files["F32"]}
    row, _ = ours(ray_eval.gate, gate | {"models": files["Q8_0"], "out": stored})
    kept = sum(f.stat().st_size for f in stored.glob("cache/references/*/*/*")) / row["tokens"]
    llama_perplexity(llama_cpp, "-m", files["F32"], "-f", text, "--kl-divergence-base", logits)

    against = "-m", files["Q4_0"], "--kl-divergence-base", logits, "--kl-divergence", "-fa"
    turns = {
        "plain": lambda out: ours(ray_eval.run, job | {"out": out}),
        "gate": lambda out: ours(ray_eval.gate, gate | {"out": out}),
        "on": lambda _: llama_perplexity(llama_cpp, *against, "on"),
        "off": lambda _: llama_perplexity(llama_cpp, *against, "off"),
    }
    seconds, found = {name: [] for name in turns}, {}
    for number in range(rounds):
        for name in alternated(number, *turns):
            out = shutil.copytree(stored, scratch / f"{name}-{number}")
            found[name], took = turns[name](out)
            seconds[name].append(took)
        check_alike("the candidate", [found["plain"]["ppl"], found["gate"]["ppl"]], 1e-4)
        check_alike("KLD", [found["gate"]["kld"], found["on"]], 1e-2)  # it quantizes activations
    best = min("on", "off", key=lambda name: statistics.median(seconds[name]))

    table = Table("measure", "ours", "against", "ratio", "target")
    theirs = logits.stat().st_size / row["tokens"]
    sizes = f"{kept:,.0f}", f"llama-perplexity: {theirs:,.0f}", f"{kept / theirs:.3f}"
    table.add("Bytes of reference a token", *sizes, table.verdict("3,000 bytes", kept <= 3000))
    for other, name, most in (
        ("plain", "A plain run", 1.4),
        (best, f"llama-perplexity (`-fa {best}`)", 1),
    ):
        ratios = [a / b for a, b in zip(seconds["gate"], seconds[other], strict=True)]
        table.add(
            "Seconds for a Q4_0 candidate",
            spread(seconds["gate"], ".1f"),
            f"{name}: {spread(seconds[other], '.1f')}",
            spread(ratios),
            table.verdict(f"at most {most}", statistics.median(ratios) <= most),
        )
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(**vars(parser.parse_args()), scratch=Path(folder))
    print("", measured, sep="\n")
    raise SystemExit(f"{measured.misses} target(s) missed." if measured.misses else 0)
