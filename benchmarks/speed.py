"""Times the product against its peers, and prints the tables of docs/speed.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import ray_eval
from benchmarks import arithmetic, gate, large_models, limits, small_job
from benchmarks.gguf_file import SMOL, write_gguf
from benchmarks.peers import timed
from benchmarks.small_job import MOST_FOR_RAY
from benchmarks.table import Table, alternated, check_alike, spread
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.vllm.settings import environment_for

GPT2 = "openai-community/gpt2"
TOLERANCE = 1e-4
ON_GPU = torch.cuda.is_available()
SHORT_DOCUMENTS = 100_000 if ON_GPU else 1000


class Benchmark(NamedTuple):
    against: str
    title: str
    target: float
    work: dict


def benchmarks(corpora, llama_cpp, scratch):
    """A GPU gets WikiText-2 ten times over. llama.cpp is the CPU build, so is met there."""
    rows, whole = (scratch / f"wikitext2-test-{unit}.jsonl" for unit in ("rows", "articles"))
    for copy in rows, whole:
        copy.write_bytes((corpora / copy.name).read_bytes() * (10 if ON_GPU else 1))
    usual = {"device": "gpu" if ON_GPU else "cpu", "engine": "torch", "context": 1024}
    strided = usual | {"corpus": rows, "protocol": "hf", "stride": 512}
    strided |= {"max_windows": 5000 if ON_GPU else 10}
    articles = usual | {"corpus": whole, "protocol": "lm-eval", "peer": "Harness"}
    articles |= (
        {"batch_sizes": [1, 4, 16, 32], "trial_documents": 12}
        if ON_GPU
        else {"batch_sizes": [1, 2], "trial_documents": 1, "max_documents": 2}
    )
    short = articles | {"corpus": scratch / "short.jsonl", "max_documents": SHORT_DOCUMENTS}
    short |= (
        {"batch_sizes": [16, 64, 256], "trial_documents": 2000}
        if ON_GPU
        else {"batch_sizes": [1, 4, 8, 16, 32], "trial_documents": 96}
    )
    write_short_documents(whole, short["corpus"])
    chunks = usual | {"protocol": "llama-cpp", "context": 512, "max_windows": 16, "device": "cpu"}
    chunks |= {"corpus": corpora / "wiki.test.raw", "peer": "LlamaPerplexity"}
    chunks |= {"program": llama_cpp / "llama-perplexity", "gguf": scratch / "model.gguf"}
    write_gguf(SMOL, chunks["gguf"])

    guide, harness, gpt2, smol = "Transformers guide", "lm-eval", {"model": GPT2}, {"model": SMOL}
    on_vllm = strided | gpt2 | {"peer": "PlainVllm", "engine": "vllm"}
    on_vllm["environment"] = environment_for(EngineSpec("vllm", GPT2, "", usual["device"], 0))
    return [
        Benchmark(guide, "gpt2, 1024 by 512", 2.0, strided | gpt2 | {"peer": "Guide"}),
        Benchmark(guide, "SmolLM2-135M, 1024 by 512", 1.6, strided | smol | {"peer": "Guide"}),
        Benchmark(harness, "gpt2, articles", 1.5, articles | gpt2),
        Benchmark(harness, "SmolLM2-135M, articles", 1.5, articles | smol),
        Benchmark(harness, f"gpt2, {SHORT_DOCUMENTS:,} short documents", 1.5, short | gpt2),
        Benchmark("llama-perplexity", "SmolLM2-135M, context 512", 1.5, chunks | smol),
        Benchmark("Plain vLLM loop", "gpt2, 1024 by 512, on vLLM", 1.25, on_vllm),
    ]


def write_short_documents(articles, path):
    """Runs of words from the articles, of log-normal length with a median of 12."""
    texts = (json.loads(line)["text"] for line in articles.read_bytes().splitlines())
    words = " ".join(texts).split()
    lengths = np.random.default_rng(0).lognormal(np.log(12), 0.8, SHORT_DOCUMENTS)
    ends = np.cumsum(lengths.astype(int) + 1)
    documents = (" ".join(words[a:b]) for a, b in zip([0, *ends], ends, strict=False))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def turn(side, work):
    """`whole` is the time of its process, as a shell sees it."""
    with tempfile.TemporaryDirectory() as scratch:
        report, out = Path(scratch, "report"), Path(scratch, "out")
        given = json.dumps(work | {"out": out}, default=str)
        command = [sys.executable, "-m", "benchmarks.turn", side, given, report]
        ended, whole = timed(lambda: subprocess.run(command, capture_output=True, errors="replace"))
        if ended.returncode:
            sys.exit(ended.stdout + ended.stderr)
        result = ray_eval.open(out).results.collect().row(0, named=True) if side == "ours" else {}
        return result | json.loads(report.read_bytes()) | {"whole": whole}


def run(benchmark, rounds, after_ours):
    """Each side's turns. The peer's best setting is found first, outside its time."""
    work = benchmark.work | {"setting": turn("tune", benchmark.work)["setting"]}
    sides = {"peer": ("peer", work), "ours": ("ours", work)}
    if work["peer"] in ("Guide", "Harness"):
        sides["on Ray"] = "ours", work | {"executor": "ray"}
    turns = {name: [] for name in sides}
    for number in range(rounds):
        for name in alternated(number, *sides):
            turns[name].append(turn(*sides[name]))
            if name == "ours":
                after_ours(turns[name][-1])
    check_alike(benchmark.title, [t["ppl"] for side in turns.values() for t in side], TOLERANCE)
    return turns, work["setting"]


def add_whole_command(table, benchmark, turns):
    ours, peer, on_ray = (
        np.array([one["whole"] for one in turns.get(name, ())])
        for name in ("ours", "peer", "on Ray")
    )

    def beyond(slower, faster):
        holds = np.median(slower - faster) <= MOST_FOR_RAY
        return spread(slower - faster, "+.1f"), table.verdict(f"at most +{MOST_FOR_RAY}", holds)

    sooner = table.verdict("above 1", np.median(peer / ours) > 1) if len(on_ray) else ""
    extra = beyond(on_ray, ours) if len(on_ray) else ("", "")
    table.add(
        benchmark.against,
        benchmark.title,
        *(spread(side, ".1f") for side in (ours, peer)),
        *(spread(peer / ours), sooner),
        *(beyond(ours, peer) if benchmark.work["engine"] == "vllm" else extra),
    )


def share_of_matrix_rate(ours):
    """Of a turn of gpt2."""
    shapes = [(1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048)] + [(8192,) * 3] * ON_GPU
    rate = arithmetic.best_matrix_rate(shapes, torch.float32, "cuda" if ON_GPU else "cpu")
    gpt2 = 144 * 768**2, 8 * 768**2, 12, 768, 50257
    needed = arithmetic.flops(*gpt2, ours["windows"], 1023, ours["tokens"])
    return needed / ours["seconds"] / rate, rate


def run_all(chosen, rounds, first):
    table = Table("against", "work", "tokens/s, ours", "tokens/s, peer", "ratio", "target")
    headers = "s, ours", "s, peer", "peer over ours", "target", "s more for Ray", "target"
    wholes, shares, setups = Table("against", "whole command", *headers), [], set()
    for benchmark in chosen:

        def note(ours, benchmark=benchmark):
            setups.add(f"{ours['hardware']}; {ours['versions']}")
            if benchmark is first:
                shares.append(share_of_matrix_rate(ours))

        turns, setting = run(benchmark, rounds, note)
        sides = ours, peer = turns["ours"], turns["peer"]
        ratios = [p["seconds"] / o["seconds"] for o, p in zip(ours, peer, strict=True)]
        tokens = ours[0]["tokens"]
        table.add(
            f"{benchmark.against} (`{setting}`)",
            f"{benchmark.title}: {tokens:,} tokens",
            *(spread([tokens / t["seconds"] for t in side], ",.0f") for side in sides),
            spread(ratios),
            table.verdict(f"{benchmark.target}", statistics.median(ratios) >= benchmark.target),
        )
        add_whole_command(wholes, benchmark, turns)
    if shares:
        share, rate = zip(*shares, strict=True)
        table.add(
            f"The best matrix product, {statistics.median(rate) / 1e9:,.0f} GFLOP/s",
            "The first row's arithmetic",
            *("", "", spread(share)),
            table.verdict("0.8", statistics.median(share) >= 0.8),
        )
    return [table, wholes], setups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="+", help="these alone, counted from 1")
    given = parser.parse_args()
    if not (given.corpora / "wiki.test.raw").exists():
        sys.exit(f"{given.corpora} lacks the reference corpora. See docs/validation.md.")

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        every = benchmarks(given.corpora, given.llama_cpp, Path(scratch))
        chosen = [every[number - 1] for number in given.only] if given.only else every
        tables, setups = run_all(chosen, given.rounds, every[0])
    if not given.only:  # each prints its rows as it goes
        tables += [small_job.measure(given.rounds), limits.measure()]
        tables += [large_models.measure(given.rounds)]
        with tempfile.TemporaryDirectory() as scratch:
            tables.append(gate.measure(given.corpora, given.llama_cpp, given.rounds, Path(scratch)))
    print("", *tables, *sorted(setups), sep="\n")
    if misses := sum(table.misses for table in tables):
        sys.exit(f"{misses} target(s) missed.")


if __name__ == "__main__":
    main()
