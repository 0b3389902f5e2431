"""lm-eval's own tasks here and in lm-eval: `agreement` and `speed`.

Both tools load the tasks by name, from local files in the layouts of the hub's data sets.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import timed
from benchmarks.table import Table
from benchmarks.tasks import FILES, MODEL, OFFLINE, TOLERANCE, as_on_the_hub
from tests.support import harness_data
from tests.support.harness_agreement import CHAT_TEMPLATE, agreements, run_peer

SETTINGS = {
    "no shots": ({"shots": 0}, ["--shots=0"]),
    "5 shots": ({"shots": 5}, ["--shots=5"]),
    "chat": ({"shots": 0, "chat_template": True}, ["--shots=0", "--chat"]),
    "5 shots, chat": ({"shots": 5, "chat_template": True}, ["--shots=5", "--chat"]),
}
TIMED_MODEL, NEXT_MODEL = "EleutherAI/pythia-70m", "EleutherAI/pythia-14m"
TIMED_TASKS = "arc_easy", "hellaswag", "piqa", "mmlu"
DATA_SETS = {
    "arc-easy": ("allenai/ai2_arc", "ARC-Easy", ("test", "validation")),
    "hellaswag": ("Rowan/hellaswag", "default", ("validation",)),
    "piqa": ("baber/piqa", "default", ("validation",)),
}


def agreement(_, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = folder / "model"
    AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(model)
    AutoTokenizer.from_pretrained(MODEL, chat_template=CHAT_TEMPLATE).save_pretrained(model)
    harness_data.write(folder)
    of_log_probs = "log-probs, relative", "in nats"
    table = Table("settings", "families", "requests", "their text", *of_log_probs, "metrics")
    for number, (title, (keys, flags)) in enumerate(SETTINGS.items()):
        peer = run_peer(model, harness_data.FAMILIES, *flags)
        found = agreements(model, peer, folder / f"out-{number}", **keys)
        for name in peer:
            print(title, name, found.get(name) or peer[name], file=sys.stderr)
        each = found.values()
        worst = max(one.log_prob_error for one in each)
        metrics = sum(one.metrics for one in each)
        table.add(
            title,
            str(len(found)),
            f"{sum(one.requests for one in each):,}",
            table.verdict("equal", all(one.has_same_requests for one in each)),
            table.verdict(f"{worst:.0e}", worst <= TOLERANCE),
            f"{max(one.log_prob_difference for one in each):.0e}",
            table.verdict(f"{metrics} equal", not any(one.unlike_metrics for one in each)),
        )
    return table


def write_real_rows(data, folder, questions, of_each_subject):
    """A task's last 200 rows are its examples."""

    def rows(name):
        return [json.loads(line) for line in (data / "tasks" / name).read_bytes().splitlines()]

    for task, (path, config, scored) in DATA_SETS.items():
        own = [as_on_the_hub(task, row) for row in rows(FILES[task][0])]
        splits = dict.fromkeys(scored, own[:questions]) | {"train": own[-200:]}
        harness_data.write_data_set(folder, path, {config: splits})
    subjects = {}
    for split, name, most in (
        ("dev", "mmlu_dev.jsonl", 5),
        ("test", FILES["mmlu"][0], of_each_subject),
    ):
        for row in rows(name):
            own = subjects.setdefault(row["subject"], {}).setdefault(split, [])
            own += [row][: most - len(own)]
    harness_data.write_data_set(folder, "cais/mmlu", subjects)


def ours(model, shots, out):
    line = [sys.executable, "-m", "ray_eval", "run", "--model", model, f"--shots={shots}", "--json"]
    line += [f"--corpus=lm-eval:{task}" for task in TIMED_TASKS]
    line += ["--engine=torch", "--dtype=float32", f"--out={out}"]
    rows = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    return {row["corpus"].split()[0]: (row["acc"], row["questions"]) for row in rows}


def theirs(shots, batch, *flags):
    with tempfile.TemporaryDirectory() as out:
        line = [sys.executable, "-m", "lm_eval", "--tasks", ",".join(TIMED_TASKS), "--device=cpu"]
        line += ["--model_args", f"pretrained={TIMED_MODEL},dtype=float32", f"--output_path={out}"]
        line += [f"--num_fewshot={shots}", f"--batch_size={batch}", *flags]
        subprocess.run(line, capture_output=True, check=True)
        results = json.loads(next(Path(out).rglob("results_*.json")).read_text())["results"]
    return {task: results[task]["acc,none"] for task in TIMED_TASKS}


def rendered_in(out):
    return {file: file.stat().st_mtime_ns for file in (out / "cache/requests").iterdir()}


def speed(data, folder, sizes=((0, 300, 5), (5, 60, 1))):
    headers = "s, ours", "s, lm-eval", "lm-eval over ours", "target", "a second checkpoint"
    table = Table("ARC-Easy, HellaSwag, PIQA and MMLU", *headers)
    for shots, questions, of_each_subject in sizes:
        write_real_rows(data, folder, questions // 5, 1)
        ours(NEXT_MODEL, shots, folder / f"warm-{shots}")
        theirs(shots, 4, "--limit=1")  # Both have now filled their caches.
        tried = {batch: timed(theirs, shots, batch)[1] for batch in (1, 4, 16)}
        best = min(tried, key=tried.get)
        print(f"lm-eval's seconds by batch size: {tried}", file=sys.stderr)

        write_real_rows(data, folder, questions, of_each_subject)
        out = folder / f"out-{shots}"
        found, own = timed(ours, TIMED_MODEL, shots, out)
        expected, peer = timed(theirs, shots, best)
        if any(abs(acc - expected[task]) * count > 1.5 for task, (acc, count) in found.items()):
            sys.exit(f"The accuracies differ: {found} and {expected}")
        before = rendered_in(out)
        ours(NEXT_MODEL, shots, out)
        total = sum(count for _, count in found.values())
        table.add(
            f"{total:,} questions, {shots} shots (batch {best})",
            *(f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}"),
            table.verdict("2", peer / own >= 2),
            table.verdict("renders nothing", rendered_in(out) == before),
        )
    return table


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=lambda path: Path(path).absolute())
    parser.add_argument("part", choices=parts)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(OFFLINE, HF_DATASETS_CACHE=f"{scratch}/cache")
        table = parts[given.part](given.corpora, Path(scratch))
    print(table)
    sys.exit(f"{table.misses} missed." if table.misses else 0)
