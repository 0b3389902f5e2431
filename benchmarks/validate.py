"""Reproduces other tools' values through the command. Prints the tables of docs/validation.md."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gguf_file import smol_files

TOLERANCE = 1e-4
GATE_FLAGS = "--protocol llama-cpp --context 512 --max-windows 16 --dtype float32 --noise-floor"
GATE_TOLERANCES = {"ppl_ratio": 1e-4, "kld": 1e-3, "top1_agreement": 1e-3, "rms_dp": 1e-3}
GATE = {
    "Q8_0": ((0.999791, 0.00148046, 0.977206, 0.009165), "pass"),
    "Q4_0": ((1.245722, 0.208630, 0.722794, 0.111994), "fail"),
    "F32": ((1, 0, 1, 0), None),
}


@dataclass(frozen=True)
class Case:
    model: str
    corpus: str
    flags: str
    expected: dict
    is_short: bool = True


CASES = [
    Case(
        "openai-community/gpt2",
        "wikitext2-test-rows.jsonl",
        "--protocol hf --context 1024 --stride 1024",
        {"windows": 281, "tokens": 287_363, "nll": 976_808.05, "ppl": 29.9405},
        is_short=False,
    ),
    Case(
        "openai-community/gpt2",
        "wikitext2-test-rows.jsonl",
        "--protocol hf --context 1024 --stride 512",
        {"windows": 561, "tokens": 287_643, "nll": 927_841.96, "ppl": 25.1705},
        is_short=False,
    ),
    Case(
        "HuggingFaceTB/SmolLM2-135M",
        "wiki.test.raw",
        "--protocol llama-cpp --context 512 --max-windows 16",
        {"tokens": 4080, "ppl": 20.0872, "ppl × nll_se_iid": 0.90774},
    ),
    Case(
        "openai-community/gpt2",
        "wikitext2-test-articles.jsonl",
        "--protocol lm-eval --context 1024 --max-documents 3",
        {"tokens": 9618, "bytes": 42_510, "words": 8278, "word_ppl": 50.36264, "bpb": 1.101062},
    ),
    Case(
        "distilbert/distilgpt2",
        "wikitext2-test-articles.jsonl",
        "--protocol sliding --context 1024 --stride 512 --max-documents 3",
        {"tokens": 9618, "nll": 35_477.516, "ppl": 39.99116, "bpb": 1.204028},
    ),
]


def measure(case, engine, corpora):
    with tempfile.TemporaryDirectory() as out:  # so that nothing stored can stand in
        command = [sys.executable, "-m", "ray_eval", "run", "--json", "--out", out]
        command += ["--model", case.model, "--corpus", corpora / case.corpus, *case.flags.split()]
        command += ["--engine", engine, "--dtype", "float32"]
        (row,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return row | {"ppl × nll_se_iid": row["ppl"] * row["nll_se_iid"]}


def holds(measured, expected):
    if isinstance(expected, int):
        return measured == expected
    return math.isclose(measured, expected, rel_tol=TOLERANCE)


def gate_table(corpora):
    lines = ["| candidate | measure | expected | measured |", "|---|---|--:|--:|"]
    with tempfile.TemporaryDirectory() as folder:
        files = smol_files(Path(folder), *GATE)
        command = [sys.executable, "-m", "ray_eval", "gate", "--json", "--out", f"{folder}/out"]
        command += ["--reference", files["F32"], "--candidate", files["Q8_0"], files["Q4_0"]]
        command += ["--corpus", corpora / "wiki.test.raw", "--engine", "torch", *GATE_FLAGS.split()]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    for row, (kind, (values, verdict)) in zip(rows, GATE.items(), strict=True):
        for (name, tolerance), expected in zip(GATE_TOLERANCES.items(), values, strict=True):
            is_near = abs(row[name] - expected) <= (tolerance * expected or 1e-6)
            miss = " MISS" * (not is_near or row["verdict"] != verdict)
            lines.append(f"| {kind} | {name} | {expected} | {row[name]:.7g}{miss} |")
            kind = ""
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--short", action="store_true", help="leave out the two long cases")
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.is_short or not arguments.short]
    if missing := sorted({c.corpus for c in cases if not (arguments.corpora / c.corpus).exists()}):
        sys.exit(f"{arguments.corpora} lacks {', '.join(missing)}. See docs/validation.md.")

    lines = ["| case | measure | expected | torch | vLLM |", "|---|---|--:|--:|--:|"]
    setups = set()
    for case in cases:
        engines = ["torch", "vllm"] if case.is_short else ["torch"]
        rows = [measure(case, engine, arguments.corpora) for engine in engines]
        setups |= {f"{row['engine']}: {row['hardware']}; {row['versions']}" for row in rows}
        title = f"{case.model.split('/')[1]}, {case.corpus}, `{case.flags}`"
        for name, expected in case.expected.items():
            cells = [
                f"{row[name]:,.8g}" + " MISS" * (not holds(row[name], expected)) for row in rows
            ]
            cells += [""] * (2 - len(cells))
            lines.append(f"| {title} | {name} | {expected:,} | {' | '.join(cells)} |")
            title = ""
    lines += ["", *gate_table(arguments.corpora)]
    misses = sum(line.count("MISS") for line in lines)
    print("\n".join([*lines, "", *sorted(setups)]))
    sys.exit(f"{misses} values miss." if misses else 0)


if __name__ == "__main__":
    main()
