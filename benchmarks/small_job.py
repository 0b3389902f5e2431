"""The whole command on a small job, where start-up is most of the time."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from benchmarks.peers import timed
from benchmarks.table import Table, alternated, check_alike, spread

MODEL = "distilbert/distilgpt2"
SAMPLE = Path(__file__).parents[1] / "jobs/sample.jsonl"
MOST_FOR_RAY = 8  # seconds


def printed_by(*command, **environment):
    how = {"env": os.environ | environment, "capture_output": True, "check": True}
    return json.loads(subprocess.run(command, **how).stdout)


def script(_):
    return printed_by(sys.executable, Path(__file__).with_name("plain_script.py"), MODEL, SAMPLE)


def command(scratch, *flags, **environment):
    line = Path(sys.executable).with_name("ray-eval"), "run", "--model", MODEL, "--corpus", SAMPLE
    line += "--engine=torch", "--device=cpu", f"--out={scratch}/out", "--json", *flags
    return printed_by(*line, **environment)[0]["ppl"]


TURNS = {
    "script": script,
    "local": command,
    "first": lambda scratch: command(scratch, XDG_CACHE_HOME=scratch, HF_HOME=HF_HOME),
    "ray": lambda scratch: command(scratch, "--executor=ray"),
}


def measure(rounds):
    """After a round that is not counted, which brings every file into memory."""
    seconds, found = {name: [] for name in TURNS}, []
    for number in range(rounds + 1):
        for name in alternated(number, *TURNS):
            with tempfile.TemporaryDirectory() as scratch:
                ppl, took = timed(TURNS[name], scratch)
            found.append(ppl)
            seconds[name] += [took] if number else []
    check_alike("the small job", found, 1e-4)

    table = Table("distilgpt2 on jobs/sample.jsonl", "whole command, s", "against", "target")
    table.add("A plain Transformers script", spread(seconds["script"], ".1f"), "", "")
    for name, title in ("local", "`ray-eval run`"), ("first", "The same, with nothing remembered"):
        ratios = [a / b for a, b in zip(seconds[name], seconds["script"], strict=True)]
        verdict = table.verdict("at most 1.1", statistics.median(ratios) <= 1.1)
        table.add(title, spread(seconds[name], ".1f"), f"{spread(ratios)} of the script", verdict)
    more = [a - b for a, b in zip(seconds["ray"], seconds["local"], strict=True)]
    table.add(
        "With `--executor ray`",
        spread(seconds["ray"], ".1f"),
        f"{spread(more, '.1f')} s more than local",
        table.verdict(f"at most {MOST_FOR_RAY} s", statistics.median(more) <= MOST_FOR_RAY),
    )
    return table


if __name__ == "__main__":
    print(measure(3))
