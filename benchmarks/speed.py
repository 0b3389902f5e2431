"""Races the product against its peers, and prints the tables of docs/speed.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import arithmetic, gate, large_models, limits
from benchmarks.gguf_file import SMOL, write_gguf
from benchmarks.table import Table, alternated, check_alike, spread

GPT2 = "openai-community/gpt2"
TOLERANCE = 1e-4
ON_GPU = torch.cuda.is_available()
SHORT_DOCUMENTS = 100_000 if ON_GPU else 1000


class Race(NamedTuple):
    against: str
    title: str
    target: float
    work: dict


def races(corpora, llama_cpp, scratch):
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
    return [
        Race(guide, "gpt2, 1024 by 512", 2.0, strided | gpt2 | {"peer": "Guide"}),
        Race(guide, "SmolLM2-135M, 1024 by 512", 1.6, strided | smol | {"peer": "Guide"}),
        Race(harness, "gpt2, articles", 1.5, articles | gpt2),
        Race(harness, "SmolLM2-135M, articles", 1.5, articles | smol),
        Race(harness, f"gpt2, {SHORT_DOCUMENTS:,} short documents", 1.5, short | gpt2),
        Race("llama-perplexity", "SmolLM2-135M, context 512", 1.5, chunks | smol),
        Race("Plain vLLM loop", "gpt2, 1024 by 512, on vLLM", 1.25, on_vllm),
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
    with tempfile.NamedTemporaryFile() as report:
        given = json.dumps(work | {"launched": time.time()}, default=str)
        command = [sys.executable, "-m", "benchmarks.contestant", side, given, report.name]
        ended = subprocess.run(command, capture_output=True, errors="replace")
        if ended.returncode:
            sys.exit(ended.stdout + ended.stderr)
        return json.load(report)


def run(race, rounds, after_ours):
    """The peer's best setting is found in its first turn, outside its time."""
    turns, work = {"ours": [], "peer": []}, dict(race.work)
    for number in range(rounds):
        for side in alternated(number, "peer", "ours"):
            turns[side].append(turn(side, work))
            if side == "ours":
                after_ours(turns[side][-1])
        work["setting"] = turns["peer"][0]["setting"]
    check_alike(race.title, [t["ppl"] for side in turns.values() for t in side], TOLERANCE)
    return turns["ours"], turns["peer"]


def share_of_matrix_rate(ours):
    """Of a turn of gpt2."""
    shapes = [(1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048)] + [(8192,) * 3] * ON_GPU
    rate = arithmetic.best_matrix_rate(shapes, torch.float32, "cuda" if ON_GPU else "cpu")
    gpt2 = 144 * 768**2, 8 * 768**2, 12, 768, 50257
    needed = arithmetic.flops(*gpt2, ours["windows"], 1023, ours["tokens"])
    return needed / ours["seconds"] / rate, rate


def race_all(chosen, rounds, first):
    headers = "tokens/s, ours", "tokens/s, peer", "ratio", "target", "start-up, s: ours, peer"
    table, shares, setups = Table("against", "work", *headers), [], set()
    for race in chosen:

        def note(ours, race=race):
            setups.add(f"{ours['hardware']}; {ours['versions']}")
            if race is first:
                shares.append(share_of_matrix_rate(ours))

        sides = ours, peer = run(race, rounds, note)
        ratios = [p["seconds"] / o["seconds"] for o, p in zip(ours, peer, strict=True)]
        tokens = ours[0]["tokens"]
        table.add(
            f"{race.against} (`{peer[0]['setting']}`)",
            f"{race.title}: {tokens:,} tokens",
            *(spread([tokens / t["seconds"] for t in side], ",.0f") for side in sides),
            spread(ratios),
            table.verdict(f"{race.target}", statistics.median(ratios) >= race.target),
            ", ".join(f"{statistics.median(t['start_up'] for t in side):.0f}" for side in sides),
        )
    if shares:
        share, rate = zip(*shares, strict=True)
        table.add(
            f"The best matrix product, {statistics.median(rate) / 1e9:,.0f} GFLOP/s",
            "The first row's arithmetic",
            *("", "", spread(share)),
            table.verdict("0.8", statistics.median(share) >= 0.8),
            "",
        )
    return table, setups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="+", help="these races alone, counted from 1")
    given = parser.parse_args()
    if not (given.corpora / "wiki.test.raw").exists():
        sys.exit(f"{given.corpora} lacks the reference corpora. See docs/validation.md.")

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        every = races(given.corpora, given.llama_cpp, Path(scratch))
        chosen = [every[number - 1] for number in given.only] if given.only else every
        table, setups = race_all(chosen, given.rounds, every[0])
    tables = [table]
    if not given.only:  # each prints its rows as it goes
        tables += [limits.measure(), large_models.measure(given.rounds)]
        with tempfile.TemporaryDirectory() as scratch:
            tables.append(gate.measure(given.corpora, given.llama_cpp, given.rounds, Path(scratch)))
    print("", *tables, *sorted(setups), sep="\n")
    if misses := sum(table.misses for table in tables):
        sys.exit(f"{misses} target(s) missed.")


if __name__ == "__main__":
    main()
