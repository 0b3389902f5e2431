"""The llama.cpp engine beside llama-perplexity, on the same files, threads and kernels."""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from transformers import AutoTokenizer

import ray_eval
from benchmarks.gate import ours as timed_scoring
from benchmarks.gguf_file import SMOL, smol_files
from benchmarks.table import Table, alternated, check_alike, spread

CONTEXT = 512
CANDIDATES = "Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0"
THREADS = len(os.sched_getaffinity(0))
# SmolLM2-135M's, in 16 bits.
HEAD_BYTES = 2 * 49152 * 576
CACHE_BYTES_A_TOKEN = 2 * 2 * 30 * 3 * 64


class Ended(NamedTuple):
    output: str
    seconds: float
    scoring_seconds: float | None


class Bench:
    def __init__(self, corpora, peer, scratch):
        self.text = corpora / "wiki.test.raw"
        self.program = peer / "llama-perplexity"
        self.scratch = scratch
        self.files = smol_files(scratch / "files", "F16", *CANDIDATES)
        self.logits = scratch / "logits"

    def fresh_store(self):
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        return self.scratch / "out"

    def peer_command(self, kind, windows, context, *flags):
        command = [self.program, "-m", self.files[kind], "-f", self.text, "-t", THREADS]
        return [*map(str, [*command, "-c", context, "--chunks", windows, *flags])]

    def peer(self, kind, windows, *flags, context=CONTEXT):
        """Its scoring is timed from its first window."""
        started = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        log = ""
        with subprocess.Popen(self.peer_command(kind, windows, context, *flags), **pipes) as run:
            for line in run.stdout:
                log += line
                if re.search(r"(computing|calculating perplexity) over", line):
                    began = time.perf_counter()
        assert run.returncode == 0, log
        return Ended(log, time.perf_counter() - started, time.perf_counter() - began)

    def gate_command(self, kinds, *flags):
        command = [sys.executable, "-m", "ray_eval", "gate", "--json", "--device", "cpu"]
        command += ["--reference", self.files["F16"], "--out", self.scratch / "out", *flags]
        return [*map(str, [*command, "--candidate", *(self.files[kind] for kind in kinds)])]

    def windows_flags(self, windows, context=CONTEXT):
        cut = "--protocol", "llama-cpp", "--context", context, "--max-windows", windows
        return "--corpus", self.text, *cut

    def our_gate(self, *flags):
        """Runs the whole command on an empty store, with nothing remembered."""
        self.fresh_store()
        with tempfile.TemporaryDirectory() as cache:
            started = time.perf_counter()
            environment = os.environ | {"XDG_CACHE_HOME": cache}
            command = self.gate_command(CANDIDATES, *flags)
            run = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert run.returncode in (0, 3, 4), run.stderr
        return Ended(run.stdout, time.perf_counter() - started, None)

    def peer_gate(self, windows):
        base = "--kl-divergence-base", self.logits
        runs = [self.peer("F16", windows, *base)]
        runs += [self.peer(kind, windows, *base, "--kl-divergence") for kind in CANDIDATES]
        times = sum(run.seconds for run in runs), sum(run.scoring_seconds for run in runs)
        return Ended("".join(run.output for run in runs), *times)


def add_ratio(table, name, ours, theirs, least):
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    target = table.verdict(f"{least:g}", statistics.median(ratios) >= least)
    table.add(name, spread(ours, ",.1f"), spread(theirs, ",.1f"), spread(ratios), target)


def scoring(bench, table, rounds, windows=16):
    """Ours is timed from when the model is loaded until the tables are written."""
    for kind in "Q8_0", "Q4_0":
        job = {"models": bench.files[kind], "corpora": bench.text, "engine": "llama-cpp"}
        job |= {"protocols": {"name": "llama-cpp", "context": CONTEXT, "max_windows": windows}}
        ours, theirs = [], []
        for number in range(rounds):
            for turn in alternated(number, "ours", "peer"):
                if turn == "ours":
                    where = {"device": "cpu", "out": bench.fresh_store()}
                    row, seconds = timed_scoring(ray_eval.run, job | where)
                    ours.append(seconds)
                else:
                    ended = bench.peer(kind, windows)
                    theirs.append(ended.scoring_seconds)
            ppl = float(re.search(r"Final estimate: PPL = ([\d.]+)", ended.output)[1])
            check_alike(kind, [row["ppl"], ppl], 5e-3)  # other batches round otherwise
        add_ratio(table, f"Scoring {kind}, {windows} windows, s", ours, theirs, 1)


def whole_gate(bench, table, rounds, windows):
    """Returns the peer's last run."""
    ours, theirs = [], []
    for number in range(rounds):
        for turn in alternated(number, "ours", "peer"):
            if turn == "ours":
                ended = bench.our_gate(*bench.windows_flags(windows))
                ours.append(ended.seconds)
            else:
                peer = bench.peer_gate(windows)
                theirs.append(peer.seconds)
    klds = {Path(row["candidate"]).stem: row["kld"] for row in json.loads(ended.output)}
    of_peer = re.findall(r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)", peer.output)
    for kind, (kld, error) in zip(CANDIDATES, of_peer, strict=True):
        if abs(klds[kind] - float(kld)) > 2 * float(error):
            sys.exit(f"{kind}: the KLDs differ: {klds[kind]} and {kld} ± {error}")
    add_ratio(table, f"A gate of four files, {windows} windows, s", ours, theirs, 1.2)
    stored = sum(file.stat().st_size for file in (bench.scratch / "out").rglob("*"))
    sizes = [stored / 1e6], [bench.logits.stat().st_size / 1e6]
    add_ratio(table, "Its disk, MB", *sizes, 20)
    return peer


def early_stop(bench, table, peer, windows):
    """The peer would take an hour for all the text, so its time a window is scaled up."""
    sentences = re.split(r"(?<= \.) ", bench.text.read_text().replace("\n", ""))
    corpus = bench.scratch / "sentences.jsonl"
    corpus.write_text("".join(json.dumps({"text": f" {text}"}) + "\n" for text in sentences))
    ended = bench.our_gate("--corpus", corpus, "--context", CONTEXT, "--early-stop")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    all_windows = len(tokenizer(bench.text.read_text(), verbose=False).input_ids) // CONTEXT
    scaled = peer.seconds + peer.scoring_seconds * (all_windows / windows - 1)
    name = f"With `--early-stop`, {len(sentences):,} sentences, s (the peer's is scaled up)"
    add_ratio(table, name, [ended.seconds], [scaled], 2)
    for row in json.loads(ended.output):
        print(row["candidate"], row["verdict"], f"{row['share_scored']:.1%}", file=sys.stderr)


def peak_memory(command):
    """Returns the most that a process and its children held together, with shared pages once."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = run, *run.children(recursive=True)
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            time.sleep(0.05)
    assert run.returncode in (0, 3, 4), command
    return peak


def memory(bench):
    """A Q4_0 candidate, against a reference that is stored already."""
    headers = "context", "ours", "the file, the cache and the head", "the rest", "llama-perplexity"
    table = Table(*headers, "target")
    rests = []
    for context, windows in (512, 16), (8192, 1):
        flags = *bench.windows_flags(windows, context), "--executor", "local"
        bench.fresh_store()
        subprocess.run(bench.gate_command(["F16"], *flags), capture_output=True, check=True)
        ours = peak_memory(bench.gate_command(["Q4_0"], *flags))
        base = "--kl-divergence-base", bench.logits
        bench.peer("F16", windows, *base, context=context)
        peer = peak_memory(bench.peer_command("Q4_0", windows, context, *base, "--kl-divergence"))
        needed = bench.files["Q4_0"].stat().st_size + context * CACHE_BYTES_A_TOKEN + HEAD_BYTES
        rests.append(ours - needed)
        sizes = [f"{size / 1e6:,.0f} MB" for size in (ours, needed, rests[-1], peer)]
        is_flat = rests[-1] <= 1.1 * rests[0]
        target = table.verdict("the rest grows by under 10%", is_flat) if len(rests) > 1 else ""
        table.add(f"{context:,}", *sizes, target)
    return table


def main():
    parts = "scoring", "gate", "early-stop", "memory"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("peer", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--windows", type=int, default=64, help="of the whole gate")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    tables = [Table("work", "ours", "llama-perplexity", "peer over ours", "target")]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.corpora, given.peer, Path(scratch))
        if "scoring" in given.only:
            scoring(bench, tables[0], 3 * given.rounds)  # its short runs vary more
        if {"gate", "early-stop"} & {*given.only}:
            peer = whole_gate(bench, tables[0], given.rounds, given.windows)
        if "early-stop" in given.only:
            early_stop(bench, tables[0], peer, given.windows)
        if "memory" in given.only:
            tables.append(memory(bench))
    print("", *tables, sep="\n")
    misses = sum(table.misses for table in tables)
    sys.exit(f"{misses} target(s) missed." if misses else 0)


if __name__ == "__main__":
    main()
