"""Measures everything but the model, with an engine that costs nothing. See docs/scale.md."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import ray_eval
from ray_eval import Job
from ray_eval.core.progress import Progress
from ray_eval.corpus import shards
from ray_eval.executors.ray import scheduler
from ray_eval.pipeline.starting import started
from ray_eval.steps import workloads
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.plan import plan, tasks_of
from ray_eval.steps.resolve import resolve
from ray_eval.steps.targets import targets_of

CORES = len(os.sched_getaffinity(0))
MODEL = "openai-community/gpt2"  # for its tokenizer
GPU_SHARD_TOKENS = 125_000  # what an 8B model gets


class FreeEngine:
    method = "none"
    can_swap = False

    def __init__(self, spec):
        self.hardware = f"process {os.getpid()}"  # a result lists each kind that scored a shard

    def score(self, windows):
        return [{"logprob": np.full(np.count_nonzero(w.targets), -3, np.float32)} for w in windows]


def pool_of_words():
    """The sample's English words, in a random order."""
    sample = map(
        json.loads, (Path(__file__).parents[1] / "jobs/sample.jsonl").read_bytes().splitlines()
    )
    words = [
        word for record in sample if record["domain"] == "prose" for word in record["text"].split()
    ]
    return " ".join(np.random.default_rng(0).choice(words, 10**6))


def write_corpus(folder, size, files):
    """Documents of about 4 KB and uneven length."""
    rng, pool = np.random.default_rng(0), pool_of_words()
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number:04}.jsonl").open("w") as file:
            written = 0
            while written < size // files:
                start, length = rng.integers(len(pool) // 2), int(rng.lognormal(8, 0.8))
                written += file.write(json.dumps({"text": pool[start : start + length]}) + "\n")


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def peak_megabytes():
    # Unlike getrusage's, this peak is not inherited from the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def job_in(folder, **protocol):
    corpus, out = folder / "corpus", folder / "out"
    return Job(
        models=MODEL,
        corpora=corpus,
        protocols=protocol,
        engine="torch",
        device="cpu",
        executor="ray",
        workers=CORES,
        out=out,
    )


@contextlib.contextmanager
def steps_of(job):
    """Yields functions that plan and that score, and the store."""
    resolved = evaluations, _, store, _ = resolve(job, progress := Progress())
    with started(job, resolved, progress, False, False) as context:
        evaluations = choose_engines(evaluations, context)

        def plan_it():
            (target,), _ = targets_of(evaluations, context)
            (stage,) = plan({target: target.first_round(context)}, context)
            (task,) = tasks_of(stage.passes, context).values()
            context.plans.clear()  # as a new driver would find it
            return task

        def score_it(task):
            progress.begin(task.plan.targets, task.plan.targets - task.tokens_left)
            context.executor.score([task])
            assert not task.error, task.error

        yield plan_it, score_it, store


def whole_job(folder):
    began = time.perf_counter()
    with (
        patch.object(shards, "shard_tokens", lambda *_: GPU_SHARD_TOKENS),
        steps_of(job_in(folder, name="sliding")) as (plan_it, score_it, store),
    ):
        task = plan_it()
        tokenized = next(folder.glob("out/cache/tokenized/*/corpus.json"))
        planning = time.time() - tokenized.stat().st_mtime
        _, scoring = timed(score_it, task)
    parts = task.assignment.corpus.parts
    return {
        "seconds": time.perf_counter() - began,
        "tokens": task.plan.targets,
        "tokenizing_tasks": len({part.name.partition("-")[0] for part in parts}),
        "tokens_per_core_second": task.plan.targets / (planning + scoring) / CORES,
        "workers": store.result(task.evaluation.id).hardware.count("process"),
        "driver_mb": peak_megabytes(),
    }


def many_shards(folder, count):
    """One window a shard. The first pass stops short of reducing, as if its driver had died."""

    def leave_unreduced(self, pool, task):
        task.is_over = not task.left

    job = job_in(folder, name="chunked", context=128, max_windows=count)
    with (
        patch.object(shards, "shard_tokens", lambda *_: 1),
        steps_of(job) as (plan_it, score_it, _),
    ):
        task = plan_it()
        with patch.object(scheduler.Scheduler, "_finish_if_scored", leave_unreduced):
            driver_seconds = -time.process_time()
            _, scoring = timed(score_it, task)
            driver_seconds += time.process_time()
        task, finding = timed(plan_it)
        assert (len(task.plan.shards), len(task.left)) == (count, 0)
        _, reducing = timed(score_it, task)
    return {
        "per_second": count / scoring,
        "per_driver_second": count / driver_seconds,
        "finding": finding,
        "reducing": reducing,
    }


def write_extreme(folder, size, shape):
    """One long document, with or without spaces, or tiny ones of 50 bytes."""
    text = pool_of_words()
    text = text.replace(" ", "") if shape == "unspaced" else text
    text = (text * (size // len(text) + 1))[:size]
    step = 50 if shape == "tiny" else size
    folder.mkdir()
    with (folder / "0.jsonl").open("w") as file:
        file.writelines(
            f"{json.dumps({'text': text[a : a + step]})}\n" for a in range(0, size, step)
        )


def peak_with_questions(count):
    """Of the whole command, in MB. A dummy engine would hide what a real one's batches keep."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    rng, words = np.random.default_rng(0), pool_of_words().split()[:5000]
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        model, task = Path(folder, "model"), Path(folder, "task.jsonl")
        config = LlamaConfig(vocab_size=50257, num_hidden_layers=1, **shape)
        LlamaForCausalLM(config).save_pretrained(model)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
        with task.open("w") as file:
            for drawn in rng.integers(len(words), size=(count, 12)):
                own = [words[number] for number in drawn]
                question = {"context": " ".join(own[:8]), "choices": own[8:], "answer": 0}
                file.write(json.dumps(question) + "\n")
        line = [sys.executable, __file__, "--task", folder]
        return float(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def in_own_driver(write, megabytes, form, shard_count=0):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "corpus"), megabytes * 10**6, form)
        line = [sys.executable, __file__, "--one", folder, "--shards", str(shard_count)]
        measured = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{megabytes} MB ({form}): {measured}", flush=True)
    return measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the large corpus")
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--task", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.task:
        files = {"models": given.task / "model", "corpora": given.task / "task.jsonl"}
        ray_eval.run(files | {"engine": "torch", "executor": "local", "out": given.task / "out"})
        print(peak_megabytes())
        return
    if given.one:
        with patch.object(workloads, "load_engine", FreeEngine):
            measured = (
                many_shards(given.one, given.shards) if given.shards else whole_job(given.one)
            )
        print(json.dumps(measured))
        return

    many = in_own_driver(write_corpus, given.shards // 1500 + 1, 1, given.shards)
    small = in_own_driver(write_corpus, given.megabytes // 10, 1)
    large, split = (in_own_driver(write_corpus, given.megabytes, files) for files in (1, 1000))
    rows = [
        ("Tokenizing tasks, one file", large["tokenizing_tasks"], ">", 1),
        ("Tokenizing tasks, 1,000 files", split["tokenizing_tasks"], ">", 1),
        ("The driver's peak memory, MB", max(large["driver_mb"], split["driver_mb"]), "<", 1000),
        ("The same, large over small", large["driver_mb"] / small["driver_mb"], "<", 1.15),
        ("Time, large over small", large["seconds"] / small["seconds"], "<", 11),
        (
            "All but tokenizing, million tokens/s/core",
            large["tokens_per_core_second"] / 1e6,
            ">",
            2,
        ),
        ("Finding what is left, s", many["finding"], "<", 30),
        ("Reducing, s", many["reducing"], "<", 120),
        ("Shards handed out a second", many["per_second"], ">", 200),
        ("The same, a second of the driver's CPU", many["per_driver_second"], ">", 200),
    ]
    for shape in "spaced", "unspaced", "tiny":
        sizes = given.megabytes // 200 or 1, given.megabytes // 20
        tenth, whole = (in_own_driver(write_extreme, size, shape) for size in sizes)
        ratio = whole["seconds"] / tenth["seconds"]
        rows.append((f"Time, {sizes[1]} MB over {sizes[0]} MB, {shape}", ratio, "<", 15))
        rows.append(("Workers that scored it", whole["workers"], ">", CORES - 1))
    few, most = map(peak_with_questions, (2000, 60_000))
    rows.append((f"Peak memory, 60,000 questions over 2,000 ({few:.0f} MB)", most / few, "<", 1.15))
    misses = 0
    for name, value, sense, target in rows:
        holds = value > target if sense == ">" else value < target
        misses += not holds
        print(f"| {name} | {value:.3g}{'' if holds else ' MISS'} | {sense} {target} |")
    sys.exit(f"{misses} target(s) missed." if misses else 0)


if __name__ == "__main__":
    main()
