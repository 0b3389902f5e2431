"""What a call from a training loop costs, against the engine's own scoring and Trainer.evaluate.

python -m benchmarks.training DATA
"""

import contextlib
import io
import itertools
import json
import math
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import ray_eval
from benchmarks.peers import timed
from benchmarks.table import Table, alternated, check_alike, spread
from ray_eval.core import machine
from ray_eval.engines.base import EngineSpec, Window
from ray_eval.engines.torch.engine import TorchEngine

MODEL, CONTEXT, WINDOWS, ROUNDS = "distilbert/distilgpt2", 512, 16, 3
MOST_OF_ENGINE = 1.05
STORED, MOST_OF_FEWEST = (30, 3000), 1.1


def stream_of(data, tokenizer):
    lines = (data / "wikitext2-valid-articles.jsonl").read_bytes().splitlines()[:10]
    rows = tokenizer([json.loads(line)["text"] for line in lines], verbose=False).input_ids
    stream = [token for ids in rows for token in (*ids, tokenizer.eos_token_id)]
    return np.array(stream[: CONTEXT * WINDOWS])


def evaluator_turn(model, evaluator):
    """Each turn gives the perplexity, and the seconds that the engine took within it."""
    steps = itertools.count()

    def turn():
        with torch.no_grad():  # so that each call has a new result to store and to compare
            model.transformer.ln_f.bias[0] += 1e-5
        return evaluator(model, next(steps)).select("ppl", "worker_seconds").row(0)

    turn()
    return turn


def engine_turn(blocks):
    engine = TorchEngine(
        EngineSpec("torch", MODEL, "float32", "cpu", CONTEXT, threads=machine.cores())
    )
    windows = [Window(ids, np.arange(CONTEXT) > 0) for ids in blocks]
    engine.score(windows[:2])
    return lambda: (math.exp(-np.mean([one["logprob"] for one in engine.score(windows)])), None)


def trainer_turn(model, blocks, folder):
    """With the batch size that is quicker on a few windows."""
    # It would count a first label among the targets, though nothing predicts that.
    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in blocks.tolist()]

    def made(size):
        settings = {"per_device_eval_batch_size": size, "prediction_loss_only": True}
        trainer = Trainer(
            model, TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    made(1).evaluate(rows[:1])
    trainer = min(map(made, (1, 4)), key=lambda one: timed(one.evaluate, rows[:4])[1])
    return lambda: (math.exp(trainer.evaluate(rows)["eval_loss"]), None)


def measure(data, folder):
    torch.set_num_threads(machine.cores())
    model, tokenizer = (
        kind.from_pretrained(MODEL) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    np.save(folder / "val.npy", stream := stream_of(data, tokenizer))
    given = folder / "val.npy", tokenizer, {"name": "gptq", "context": CONTEXT}
    stored = ray_eval.Evaluator(*given, out=folder / "out", track="tensorboard")
    blocks = stream.reshape(WINDOWS, CONTEXT)
    calls = {
        "`evaluator(model)`": evaluator_turn(model, ray_eval.Evaluator(*given)),
        "The same, with `out` and TensorBoard": evaluator_turn(model, stored),
    }
    job, trainer = "A job's torch engine, on its own copy of the model", "`Trainer.evaluate`"
    turns = calls | {job: engine_turn(blocks), trainer: trainer_turn(model, blocks, folder)}

    seconds, scoring, found = {name: [] for name in turns}, {name: [] for name in turns}, []
    for number in range(ROUNDS):
        for name in alternated(number, *turns):
            (ppl, within), took = timed(turns[name])
            found.append(ppl)
            seconds[name].append(took)
            scoring[name].append(within)
    check_alike("the windows", found, 1e-4)

    headers = (
        "seconds",
        "beyond its scoring, s",
        "of its scoring",
        "of a job's engine",
        "of the Trainer",
    )
    table = Table(f"distilgpt2, {WINDOWS} windows of {CONTEXT}", *headers, "targets")
    for name in calls:
        own = seconds[name]
        ratios = [
            np.divide(own, other) for other in (scoring[name], seconds[job], seconds[trainer])
        ]
        of_scoring, _, of_trainer = map(statistics.median, ratios)
        targets = (
            table.verdict(f"at most {MOST_OF_ENGINE} of its scoring", of_scoring <= MOST_OF_ENGINE),
            table.verdict("below the Trainer", of_trainer < 1),
        )
        beyond = spread(np.subtract(own, scoring[name]))
        table.add(name, spread(own), beyond, *map(spread, ratios), "; ".join(targets))
    for name in job, trainer:
        table.add(name, spread(seconds[name]), *[""] * 5)
    return table


def measure_history(folder):
    """Times calls on a tiny module, whose scoring is too quick to hide the cost of the store."""
    texts = [{"text": "abc"[n % 3 :] * (9 + n), "kind": "xy"[n % 2]} for n in range(40)]
    given = {"source": texts, "domain_field": "kind"}, list("abc")
    turns = {}
    for count in STORED:
        evaluator = ray_eval.Evaluator(*given, out=folder / f"{count}", track="tensorboard")
        steps = itertools.count()
        turns[count] = partial(call_on_new_weights, evaluator, steps)
        with contextlib.redirect_stderr(io.StringIO()):  # most steps are regressions
            for _ in range(count):
                turns[count]()
    seconds = {count: [] for count in STORED}
    for number in range(20):
        for count in alternated(number, *STORED):
            seconds[count].append(timed(turns[count])[1])

    table = Table("stored results", "seconds a call", f"of that with {STORED[0]}", "target")
    for count in STORED:
        ratio = statistics.median(seconds[count]) / statistics.median(seconds[STORED[0]])
        verdict = table.verdict(f"at most {MOST_OF_FEWEST}", ratio <= MOST_OF_FEWEST)
        table.add(f"{count:,}", spread(seconds[count]), f"{ratio:.2f}", verdict)
    return table


def call_on_new_weights(evaluator, steps):
    step = next(steps)
    weights = torch.eye(3).roll(1, 1) * math.log(2 + step)
    evaluator(torch.nn.Embedding.from_pretrained(weights), step)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tables = measure(Path(sys.argv[1]), Path(scratch)), measure_history(Path(scratch))
    print(*tables, sep="\n\n")
    sys.exit(any(table.misses for table in tables))
