"""Real servers: `agreement` with torch, a gate's `verdicts`, and `speed` against lm-eval."""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.gguf_file import SMOL, smol_files
from benchmarks.peers import timed
from benchmarks.real_servers import llama_server, vllm_server
from benchmarks.table import Table, alternated, check_alike, spread
from benchmarks.tasks import OFFLINE, write_task
from benchmarks.validate_llama_cpp import ON_TORCH, ours

CONTEXT, MAX_KLD, ROUNDS = 512, 0.02, 2
CONCURRENCIES = 4, 16, 64
SAMPLE = Path(__file__).parent.parent / "jobs/sample.jsonl"
DEPLOYMENTS = [
    ("F16", "f16", "pass"),
    ("Q8_0", "f16", "pass"),
    ("Q4_0", "f16", "fail"),
    ("Q8_0", "q4_0", "fail"),
]


def articles(data, folder, count):
    lines = (data / "wikitext2-test-articles.jsonl").read_bytes().splitlines(keepends=True)
    file = folder / "articles.jsonl"
    file.write_bytes(b"".join(lines[:count]))
    return file


def agreement(data, folder, _):
    """The context is the server's limit, so that full windows are tried too."""
    tasks = [write_task(data, task, 0, 100, folder) for task in ("arc-easy", "lambada")]
    with vllm_server(SMOL, "--max-model-len", CONTEXT) as server:
        job = {"models": [ON_TORCH, server.url], "corpora": [articles(data, folder, 2), *tasks]}
        rows = ours("run", folder, **job, protocols={"context": CONTEXT})
    table = Table("corpus", "measure", "torch", "vLLM's server", "target")
    for local, served in zip(rows[:3], rows[3:], strict=True):
        is_near = math.isclose(local["ppl"], served["ppl"], rel_tol=1e-4)
        figures = (f"{row['ppl']:.6f}" for row in (local, served))
        table.add(local["corpus"], "perplexity", *figures, table.verdict("to 1e-4", is_near))
        if local["acc"] is not None:
            picks = [
                pl.read_parquet(folder / "out/choices" / row["evaluation_id"])["is_picked"]
                for row in (local, served)
            ]
            verdict = table.verdict("the same answers", picks[0].equals(picks[1]))
            figures = (f"{row['acc']:.0%}" for row in (local, served))
            table.add(local["corpus"], "accuracy", *figures, verdict)
    return table


def verdicts(_, folder, programs):
    files = smol_files(folder, "F16", "Q8_0", "Q4_0")
    table = Table("file", "cache", "sampled KLD (95% interval)", "verdict", "target")
    for kind, cache, expected in DEPLOYMENTS:
        with llama_server(programs, files[kind], "-ctk", cache, "-ctv", cache) as server:
            gate = {"reference": ON_TORCH, "max_kld": MAX_KLD}
            (row,) = ours("gate", folder, models=server.url, corpora=SAMPLE, gate=gate)
        value, low, high = (f"{row[f'sampled_kld{end}']:.3g}" for end in ("", "_low", "_high"))
        verdict = table.verdict(expected, row["verdict"] == expected)
        table.add(kind, cache, f"{value} ({low}–{high})", row["verdict"], verdict)
    return table


def text_task(data, folder):
    """Returns our corpus, and leaves the harness's file of the task beside it."""
    file = articles(data, folder, 4)
    config = {
        **{"task": "text", "dataset_path": "json", "test_split": "test"},
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(folder / "cache")},
        **{"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (folder / "text.yaml").write_text(json.dumps(config))
    return {"source": file, "name": "text"}


def harness(url, name, concurrency, folder):
    out = tempfile.mkdtemp(dir=folder)
    settings = f"model={SMOL},base_url={url}/completions,num_concurrent={concurrency}"
    settings += f",tokenizer_backend=huggingface,max_length={CONTEXT + 1}"
    line = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
    line += ["--model_args", settings, "--tasks", folder / f"{name}.yaml", "--output_path", out]
    subprocess.run(line, env=os.environ | OFFLINE, capture_output=True, check=True)
    found = json.loads(next(Path(out).rglob("results_*.json")).read_text())["results"][name]
    return found.get("acc,none") or found["byte_perplexity,none"]


def speed(data, folder, _):
    corpora = write_task(data, "arc-easy", 0, 200, folder), text_task(data, folder)
    headers = "lm-eval's best concurrency", "its seconds", "ours", "its time over ours"
    table = Table("corpus", *headers, "target", "our share of the CPU time", "target")
    with vllm_server(SMOL, "--max-model-len", 2 * CONTEXT) as server:
        for corpus in corpora:
            table.add(corpus["name"], *_race(server, corpus, folder, table))
    return table


def _race(server, corpus, folder, table):
    """Times whole commands, with our default concurrency and an empty store."""
    shares = []

    def client_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def run_ours():
        job = {"models": server.url, "corpora": corpus}
        job["protocols"] = {"name": "lm-eval", "context": CONTEXT}
        client, served = client_seconds(), server.cpu_seconds()
        (row,) = ours("run", Path(tempfile.mkdtemp(dir=folder)), **job)
        client = client_seconds() - client
        shares.append(client / (client + server.cpu_seconds() - served))
        return row["acc"] or 2 ** row["bpb"]

    def run_peer(concurrency=None):
        return harness(server.url, corpus["name"], concurrency or best, folder)

    run_ours()  # which warms the server, and both tools' caches of the tokenizer
    shares.clear()
    best = min(CONCURRENCIES, key=lambda concurrency: timed(run_peer, concurrency)[1])
    seconds = {run_peer: [], run_ours: []}
    for number in range(ROUNDS):
        figures = []
        for turn in alternated(number, run_peer, run_ours):
            figure, taken = timed(turn)
            figures.append(figure)
            seconds[turn].append(taken)
        check_alike(corpus["name"], figures, 1e-3)
    ratios = [peer / own for peer, own in zip(*seconds.values(), strict=True)]
    return (
        *(str(best), *(spread(own, ".0f") for own in seconds.values()), spread(ratios)),
        table.verdict("1", statistics.median(ratios) >= 1),
        spread(shares, ".1%"),
        table.verdict("10%", statistics.median(shares) < 0.1),
    )


PARTS = {part.__name__: part for part in (agreement, verdicts, speed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("programs", type=Path, help="the folder of llama-server")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    given = parser.parse_args()
    tables = []
    for name in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            tables.append(PARTS[name](given.data.absolute(), Path(scratch), given.programs))
    print("", *tables, sep="\n")
    misses = sum(table.misses for table in tables)
    sys.exit(f"{misses} values miss." if misses else 0)


if __name__ == "__main__":
    main()
