"""Reproduces other tools' values through the command, and prints the table of docs/validation.md.

Usage: validate.py CORPORA_FOLDER [--short]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

TOLERANCE = 1e-4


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--short", action="store_true", help="leave out the two long cases")
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.is_short or not arguments.short]
    if missing := sorted({c.corpus for c in cases if not (arguments.corpora / c.corpus).exists()}):
        sys.exit(f"{arguments.corpora} lacks {', '.join(missing)}. See docs/validation.md.")

    lines = ["| case | measure | expected | torch | vLLM |", "|---|---|--:|--:|--:|"]
    misses, setups = 0, set()
    for case in cases:
        engines = ["torch", "vllm"] if case.is_short else ["torch"]
        rows = [measure(case, engine, arguments.corpora) for engine in engines]
        setups |= {f"{row['engine']}: {row['hardware']}; {row['versions']}" for row in rows}
        title = f"{case.model.split('/')[1]}, {case.corpus}, `{case.flags}`"
        for name, expected in case.expected.items():
            cells = [
                f"{row[name]:,.8g}" + " MISS" * (not holds(row[name], expected)) for row in rows
            ]
            misses += sum("MISS" in cell for cell in cells)
            cells += [""] * (2 - len(cells))
            lines.append(f"| {title} | {name} | {expected:,} | {' | '.join(cells)} |")
            title = ""
    print("\n".join([*lines, "", *sorted(setups)]))
    sys.exit(f"{misses} values miss." if misses else 0)


if __name__ == "__main__":
    main()
