"""Holds tasks of lm-eval, as they are scored here, against lm-eval's own run of them."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import polars as pl

import ray_eval
from ray_eval.core.progress import QuietProgress
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.readers import read_documents
from ray_eval.corpus.task_chats import in_template
from ray_eval.models.tokenizers import load_tokenizer
from ray_eval.spec.job_file import make_job
from ray_eval.steps.resolve import resolve

CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


class Agreement(NamedTuple):
    requests: int
    has_same_requests: bool
    log_prob_error: float
    """The largest, over the log-prob itself where that is beyond 1."""
    log_prob_difference: float
    """The largest, in nats."""
    metrics: int
    unlike_metrics: list


def run_peer(model, names, *flags):
    script = Path(__file__).with_name("harness_peer.py")
    with tempfile.NamedTemporaryFile(suffix=".json") as out:
        line = [sys.executable, script, model, out.name, "--tasks", ",".join(names), *flags]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(Path(out.name).read_text())


def agreements(model, peer, out, engine="torch", **keys):
    """Scores all that the peer could, in one job, and returns an `Agreement` for each name."""
    names = [name for name, found in peer.items() if "error" not in found]
    corpora = [{"source": f"lm-eval:{name}", **keys} for name in names]
    job = {"models": model, "corpora": corpora, "engine": engine, "dtype": "float32", "out": out}
    results = ray_eval.run(job)
    tables = ray_eval.open(out)
    template = load_tokenizer(str(model), None, False).chat_template

    requests, log_probs, metrics = {}, {}, {}
    for evaluation in resolve(make_job(job), QuietProgress()).evaluations:
        corpus = evaluation.corpus
        key = results.filter(corpus=corpus.name)["evaluation_id"].item()
        own = pl.col("evaluation_id") == key
        choices = tables.choices.filter(own).collect()
        documents = dict(tables.documents.filter(own).select("document", "nll").collect().rows())
        read = read_documents(Piece.whole(corpus.files[0]), corpus.given)
        for number, document in enumerate(read):
            task = document.domain or corpus.grader.loaded.name
            requests.setdefault(task, []).append(_requests(document, corpus.given, template))
            scored = choices.filter(document=number)["log_prob"].to_list()
            log_probs.setdefault(task, []).append(scored or [-documents.get(number, 0)])
        rows = tables.metrics.filter(own).select("task", "metric", "value").collect()
        metrics |= {(task, metric): value for task, metric, value in rows.rows()}
    for suite, listed in tables.suites.select("suite", "metrics").collect().rows():
        metrics |= {(suite.split()[0], one["metric"]): one["value"] for one in listed or ()}
    return {name: _agreement(peer[name], requests, log_probs, metrics) for name in names}


def _requests(document, corpus, template):
    question = document.question
    if not question:
        return [[document.text]]
    if corpus.chat_template:
        question = in_template(question, template)
    return [[prompt, question.gap + ending] for prompt, ending in question.pairs]


def _agreement(theirs, requests, log_probs, metrics):
    expected = {task: [one["requests"] for one in own] for task, own in theirs["samples"].items()}
    differences = [
        (abs(found - known), known)
        for task, samples in theirs["samples"].items()
        for sample, own in zip(samples, log_probs[task], strict=True)
        # The unconditional requests of acc_mutual_info are not stored.
        for known, found in zip(sample["log_probs"], own, strict=False)
    ]
    values = {
        (task, metric): value
        for task, own in theirs["metrics"].items()
        for metric, value in own.items()
    }
    return Agreement(
        requests=sum(len(one) for own in expected.values() for one in own),
        has_same_requests=all(requests[task] == own for task, own in expected.items()),
        log_prob_error=max(gap / max(abs(known), 1) for gap, known in differences),
        log_prob_difference=max(gap for gap, _ in differences),
        metrics=len(values),
        unlike_metrics=[key for key, value in values.items() if not _alike(metrics[key], value)],
    )


def _alike(found, known):
    if found is None:
        return not math.isfinite(known)
    return math.isclose(found, known, rel_tol=1e-4, abs_tol=1e-4)
