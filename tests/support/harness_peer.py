"""Runs lm-eval itself and writes its metrics, requests and log-probabilities as JSON.

Start it in the folder that `harness_data.write` filled.
"""

import argparse
import json
from numbers import Real
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def _numbers(pairs):
    return {
        key.removesuffix(",none"): float(value)
        for key, value in pairs
        if isinstance(value, Real | np.bool_) and "_stderr" not in key
    }


def _sample(sample):
    return {
        "requests": sample["arguments"],
        "log_probs": [float(np.ravel(answer)[0]) for answer in sample["filtered_resps"]],
        "metrics": _numbers((key, sample[key]) for key in sample["metrics"]),
    }


def _evaluate(name, **options):
    if options["task_manager"].include_path:  # lm-eval cannot load a group by its path.
        name = Path(name).stem
    try:
        found = lm_eval.simple_evaluate(tasks=[name], log_samples=True, **options)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    metrics, samples = {}, {}
    for task, values in found["results"].items():
        metrics[task] = _numbers(pair for pair in values.items() if "," in pair[0])
    for task, rows in found["samples"].items():
        samples[task] = [_sample(row) for row in sorted(rows, key=lambda row: row["doc_id"])]
    return {"metrics": metrics, "samples": samples}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", required=True, type=lambda text: text.split(","))
    parser.add_argument("--shots", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--include-path")
    args = parser.parse_args()
    by_name = not all(name.endswith((".yaml", ".yml")) for name in args.tasks)
    options = {
        "model": HFLM(pretrained=args.model, dtype="float32", device="cpu", batch_size=4),
        "task_manager": TaskManager(include_path=args.include_path, include_defaults=by_name),
        "num_fewshot": args.shots,
        "apply_chat_template": args.chat,
        "limit": args.limit,
        "bootstrap_iters": 0,
    }
    if args.seed is not None:
        options["fewshot_random_seed"] = args.seed
    args.out.write_text(json.dumps({name: _evaluate(name, **options) for name in args.tasks}))
