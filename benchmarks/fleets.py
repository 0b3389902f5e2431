"""Times what a fleet does besides scoring: finding, ranking, comparing, reporting and overlaps.

python -m benchmarks.fleets DATA [--evaluations N] [--checkpoints N]
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import ray_eval
from benchmarks.table import alternated
from ray_eval.core.files import SETTLING_SECONDS
from ray_eval.executors.ray import session
from ray_eval.store.opening import open_store
from tests.support import tiny
from tests.support.corpora import letters, texts_of, write_jsonl
from tests.support.stored import add_result

CORPORA = 5


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def command(*arguments, **env):
    line = [sys.executable, "-m", "ray_eval", *map(str, arguments)]
    return timed(
        lambda: subprocess.run(line, check=True, capture_output=True, env=os.environ | env)
    )


def leaderboard(folder, evaluations):
    """Of 200 series on five corpora, each result with 200 documents in 20 domains."""
    draw, store = np.random.default_rng(0), open_store(str(folder), writes=True)
    base = draw.normal(3, 0.5, 200)
    for number in range(evaluations):
        corpus, run, step = number % CORPORA, number // CORPORA % 200, number // CORPORA // 200
        losses = base + draw.normal(run / 1000 + 1 / (step + 1), 0.02, len(base))
        names = {"corpus": f"corpus-{corpus}", "corpus_fingerprint": str(corpus)}
        add_result(
            folder, f"run-{run}/step-{step}", losses, 20, series=f"run-{run}", step=step, **names
        )
    time.sleep(SETTLING_SECONDS)
    opened = ray_eval.open(folder)
    yield (
        "the first leaderboard, which makes the index",
        timed(lambda: opened.leaderboard),
        "s",
        None,
    )
    ours = np.median([timed(lambda: opened.leaderboard.collect()) for _ in range(3)])
    yield f"the leaderboard of {evaluations:,} evaluations", ours, "s", ours < 2
    plain = timed(lambda: opened.results.sort("corpus", "bpb").collect())
    yield "polars sorting the same files, with no ties", plain, "s", None
    sql = "SELECT * FROM leaderboard WHERE rank = 1"
    yield (
        "the same by `ray-eval query`, with Python's start",
        command("query", sql, "--out", folder),
        "s",
        None,
    )
    yield "writing their report", command("report", "--out", store.root), "s", None
    size = (folder / "report.html").stat().st_size / 1e6
    yield "that report", size, "MB", size < 15


def recipes(folder, count):
    """Of five seeds and 20 steps each. Every result has 200 documents in 20 domains."""
    draw = np.random.default_rng(0)
    base = draw.normal(3, 0.5, 200)
    for recipe, seed, step in itertools.product(range(count), range(5), range(1, 21)):
        losses = base + draw.normal(1 / step + draw.normal(0, 0.01), 0.02, len(base))
        series = f"recipe{recipe}-seed{seed}"
        add_result(folder, f"{series}/step-{step}", losses, 20, series=series, step=step)
    sides = {
        "checkpoints": ("recipe0-seed0/step-20", "recipe1-seed0/step-20"),
        "recipes": ("recipe0", "recipe1"),
    }
    seconds = {kind: [] for kind in sides}
    for number in range(5):
        for kind in alternated(number, *sides):
            seconds[kind].append(command("compare", *sides[kind], "--out", folder))
    for kind, own in seconds.items():
        yield f"`compare` of two {kind}, among {100 * count:,} results", np.median(own), "s", None
    ratio = np.median(np.divide(seconds["recipes"], seconds["checkpoints"]))
    yield "the recipes' time over the checkpoints'", ratio, "times", ratio < 1.25


def finding(folder, checkpoints):
    """The first night scores tiny models of 3 MB, which differ in one weight."""
    first = tiny.save(folder / "run/step-0", "llama", hidden_size=512)
    weights = (first / "model.safetensors").read_bytes()
    for step in range(1, checkpoints):
        copy = shutil.copytree(first, folder / f"run/step-{step}")
        (copy / "model.safetensors").write_bytes(weights[:-4] + np.float32(step / 1000).tobytes())
    corpus = write_jsonl(folder / "c.jsonl", [letters(50 + n) for n in range(10)])
    line = "run", "--model", folder / "run/step-*", "--corpus", corpus, "--out", folder / "out"
    time.sleep(SETTLING_SECONDS)
    for machine in "first", "second":
        seconds = command(
            *line, "--engine", "torch", "--device", "cpu", XDG_CACHE_HOME=str(folder / machine)
        )
    yield (
        f"a night with {checkpoints} stored checkpoints, on a new machine",
        seconds,
        "s",
        seconds < 30,
    )


def overlaps(folder, data):
    """WikiText's and Wikipedia's words in new orders, so that no block repeats."""
    test, draw = data / "wikitext2-test-articles.jsonl", random.Random(0)
    valid = data / "wikitext2-valid-articles.jsonl"
    english = "".join(texts_of(valid)).split(". ")
    mixed = "".join(texts_of(data / "wikipedia-4-languages.jsonl")).split(". ")
    cores, peaks = len(os.sched_getaffinity(0)), []
    with session.connected(None):
        copies = [shutil.copy(valid, folder / f"copy-{n}.jsonl") for n in range(4 * cores)]
        ray_eval.overlap(test, copies, out=folder / "warm")  # starts every worker
        for name, sentences, megabytes in (
            ("english.jsonl", english, 100),
            ("english.jsonl", english, 1000),
            ("english.txt", english, 400),
            ("four-languages.jsonl", mixed, 400),
        ):
            with (train := folder / name).open("w", encoding="utf-8") as file:
                while file.tell() < megabytes * 1e6:
                    text = ". ".join(draw.choices(sentences, k=20))
                    record = json.dumps({"text": text}, ensure_ascii=False)
                    file.write(f"{text if name.endswith('.txt') else record}\n")
            seconds = timed(lambda: ray_eval.overlap(test, train, out=folder / "out"))
            rate = megabytes / cores / seconds
            peaks.append(max(map(peak_bytes, psutil.Process().children(recursive=True))) / 1e6)
            # The smallest is the yardstick of memory. Much of its time goes to the test set.
            is_fast = rate >= 20 if megabytes > 100 else None
            yield f"overlap against {megabytes:,} MB of {name}", rate, "MB/s a core", is_fast
            yield (
                "the largest of Ray's processes so far",
                peaks[-1],
                "MB",
                peaks[-1] < 1.5 * peaks[0],
            )


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int((status.partition("VmHWM:")[2].split() or [0])[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--evaluations", type=int, default=10_000)
    parser.add_argument("--checkpoints", type=int, default=500)
    parser.add_argument("--only", choices=["overlaps", "finding", "leaderboard", "recipes"])
    given, misses = parser.parse_args(), 0
    for part, size in (
        (overlaps, given.data),
        (finding, given.checkpoints),
        (leaderboard, given.evaluations),
        (recipes, 20),
    ):
        with tempfile.TemporaryDirectory() as folder:
            for what, value, unit, holds in (
                part(Path(folder), size) if given.only in (None, part.__name__) else ()
            ):
                print(
                    f"{what}: {value:.3g} {unit}{' MISSED' * (holds is not None and not holds)}",
                    flush=True,
                )
                misses += holds is not None and not holds
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
