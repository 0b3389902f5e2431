"""Holds the llama-cpp engine to Transformers, to llama-perplexity and to the torch engine."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.gguf_file import SMOL, smol_files
from benchmarks.table import Table
from benchmarks.tasks import FILES

CONTEXT, WINDOWS = 512, 16
PROTOCOL = {"name": "llama-cpp", "context": CONTEXT, "max_windows": WINDOWS}
QUANTIZED = ("Q8_0", "f16"), ("Q4_0", "f16"), ("Q4_K_M", "f16"), ("Q8_0", "q4_0")
ON_TORCH = {"source": SMOL, "name": "torch", "engine": "torch", "dtype": "float32"}
UNROUNDED = {"cache_type_k": "f32", "cache_type_v": "f32"}


def on_llama_cpp(file, name, **options):
    return {"source": file, "name": name, "engine": "llama-cpp", "engine_options": options}


def ours(command, folder, **job):
    """Returns the command's rows. A gate's verdict does not matter here."""
    file = folder / "job.yaml"
    file.write_text(json.dumps(job | {"out": folder / "out", "device": "cpu"}, default=str))
    line = [sys.executable, "-m", "ray_eval", command, file, "--json"]
    ended = subprocess.run(line, stdout=subprocess.PIPE)
    if ended.returncode in (1, 2):
        sys.exit(f"ray-eval {command} failed.")
    return json.loads(ended.stdout)


def plain_perplexity(text):
    """Scores the second half of each window in a plain Transformers loop."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    ids = AutoTokenizer.from_pretrained(SMOL)(text.read_text(), verbose=False).input_ids
    losses = []
    with torch.inference_mode():
        for window in torch.tensor(ids[: CONTEXT * WINDOWS]).split(CONTEXT):
            logits = model(window[None]).logits[0, CONTEXT // 2 : -1].double()
            losses.append(torch.nn.functional.cross_entropy(logits, window[CONTEXT // 2 + 1 :]))
    return math.exp(torch.stack(losses).mean())


def float32(data, files, folder, _):
    text = data / "wiki.test.raw"
    model = on_llama_cpp(files["F32"], "F32", **UNROUNDED)
    job = {"models": [model], "corpora": text}
    (row,) = ours("gate", folder, **job, protocols=PROTOCOL, gate={"reference": ON_TORCH})
    expected = plain_perplexity(text)
    table = Table("measure", "Transformers", "llama-cpp", "target")
    is_near = math.isclose(row["ppl"], expected, rel_tol=1e-4)
    table.add("ppl", f"{expected:.6f}", f"{row['ppl']:.6f}", table.verdict("to 1e-4", is_near))
    table.add("kld", "", f"{row['kld']:.1e}", table.verdict("under 1e-5", row["kld"] < 1e-5))
    return table


def llama_perplexity(peer, *arguments):
    threads = len(os.sched_getaffinity(0))
    line = [peer / "llama-perplexity", "-t", threads, "-c", CONTEXT, "--chunks", WINDOWS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    ended = subprocess.run([*map(str, line), *arguments], **pipes)
    if ended.returncode:
        sys.exit(f"llama-perplexity failed:\n{ended.stdout}")
    return ended.stdout


def quantized(data, files, folder, peer):
    text = data / "wiki.test.raw"
    models = [
        on_llama_cpp(files[kind], f"{kind} {cache}", cache_type_k=cache, cache_type_v=cache)
        for kind, cache in QUANTIZED
    ]
    gate = {"reference": on_llama_cpp(files["F32"], "reference")}
    rows = ours("gate", folder, models=models, corpora=text, protocols=PROTOCOL, gate=gate)
    klds = {row["candidate"]: row["kld"] for row in rows}

    base = "--kl-divergence-base", folder / "logits"
    llama_perplexity(peer, "-m", files["F32"], "-f", text, *base)
    table = Table("file", "cache", "llama-perplexity's KLD", "ours", "standard errors apart")
    for kind, cache in QUANTIZED:
        flags = "-m", files[kind], "-ctk", cache, "-ctv", cache, "--kl-divergence"
        printed = llama_perplexity(peer, *flags, *base)
        theirs, error = map(float, re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", printed).groups())
        kld = klds[f"{kind} {cache}"]
        apart = abs(kld - theirs) / error
        verdict = table.verdict(f"{apart:.2f}", apart <= 2)
        table.add(kind, cache, f"{theirs:.6f} ± {error:.6f}", f"{kld:.6f}", verdict)
    return table


def tasks(data, files, folder, _):
    corpora = [
        {"source": data / "tasks" / file, "name": task, "task": task, "max_documents": 20}
        for task, (file, _) in FILES.items()
    ]
    examples = {"shots": 5, "shots_from": data / "tasks/mmlu_dev.jsonl", "max_documents": 5}
    corpora.append(corpora[-1] | examples | {"name": "mmlu, five shots"})
    models = [ON_TORCH, on_llama_cpp(files["F32"], "F32", **UNROUNDED)]
    rows = ours("run", folder, models=models, corpora=corpora)
    choices = folder / "out/choices"
    logprobs = {
        (row["engine"], row["corpus"]): pl.read_parquet(choices / row["evaluation_id"])["log_prob"]
        for row in rows
    }
    table = Table("task", "choices", "largest difference")
    for corpus in corpora:
        gaps = logprobs["llama-cpp", corpus["name"]] - logprobs["torch", corpus["name"]]
        worst = abs(gaps.to_numpy()).max()
        table.add(corpus["name"], str(len(gaps)), table.verdict(f"{worst:.0e}", worst <= 1e-3))
    return table


PARTS = {part.__name__: part for part in (float32, quantized, tasks)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    data = given.data.absolute()
    if not ((data / "wiki.test.raw").exists() and (data / "tasks").exists()):
        sys.exit(f"{given.data} lacks wiki.test.raw or tasks/. See docs/validation.md.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = smol_files(folder, "F32", "Q8_0", "Q4_0", "Q4_K_M")
        tables = [PARTS[name](data, files, folder, given.peer) for name in given.only]
    print("", *tables, sep="\n")
    misses = sum(table.misses for table in tables)
    sys.exit(f"{misses} values miss." if misses else 0)


if __name__ == "__main__":
    main()
