"""Picks a job's executor. The choice changes how soon the answer comes, and never the answer."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

from ray_eval.core import machine
from ray_eval.core.patching import is_main_thread
from ray_eval.core.progress import Progress
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.shards import FLOPS
from ray_eval.engines.catalog import declaration
from ray_eval.engines.hardware import count_gpus
from ray_eval.executors.local import LocalExecutor
from ray_eval.executors.sizing import device_here, worker_threads
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import size_on_disk
from ray_eval.spec import engine_options
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.executor import Executor
from ray_eval.store.store import Store

LONG_SECONDS = 600  # of which Ray's start is a hundredth
MUCH_TEXT = 64 * 2**20  # bytes, which take one core about a minute to tokenize

# Rough figures, since nothing has been read yet.
_BYTES_PER_TOKEN = 4
_BYTES_PER_DOCUMENT = 8000
_DOMAINS = 10
_UNPACKING = 3


class Work(NamedTuple):
    """What a job has to do, as far as that can be told before it starts."""

    to_score: Sequence[Evaluation] = ()
    text_bytes: int = 0


def start_executor(
    job: Job,
    store: Store,
    cache: CheckpointCache,
    progress: Progress,
    work: Work,
    verbose: bool = False,
) -> AbstractContextManager[Executor]:
    loaded_here = [one for one in work.to_score if not one.is_served]
    reason = reason_for_ray(job, work._replace(to_score=loaded_here))
    if reason and not joins_cluster(job):
        from ray_eval.executors.ray.private import obstacle_to_starting

        obstacle = obstacle_to_starting()
        if obstacle:
            progress.note(f"Warning: the job has only one worker, since {obstacle}.", once=True)
            reason = None
    if not reason:
        if work.to_score:
            progress.note("Executor: local, in this process.")
        return closing(LocalExecutor(job, store, cache, progress, verbose))
    progress.note(f"Executor: ray, {reason}.")
    # Only now, so that no other job waits for this import.
    from ray_eval.executors.ray.executor import start_ray

    first = loaded_here[0].spec(device_here(job), 1) if loaded_here else None
    has_little_text = work.text_bytes <= MUCH_TEXT
    return start_ray(job, store, cache, progress, first, has_little_text, verbose)


def joins_cluster(job: Job) -> bool:
    """Returns whether the job runs on a cluster that it names, or that the caller has started."""
    is_started = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return job.executor != "local" and bool(job.address or is_started)


def reason_for_ray(job: Job, work: Work) -> str | None:
    if job.executor == "local" or not (work.to_score or work.text_bytes):
        return None
    if joins_cluster(job):
        return f"on the cluster at {job.address}" if job.address else "which is already started"
    if job.executor == "ray":
        return "as the job asks"
    reason = _reason_for_workers(job, work.to_score) if work.to_score else None
    if reason:
        return reason
    if work.text_bytes > MUCH_TEXT and machine.cores() > 1:
        return "to read the text on all cores"
    return None


def text_bytes(corpus: CorpusFiles) -> int:
    """Estimates how many bytes of text have to be read."""
    size = 0
    for file in corpus.files:
        is_packed = file.compression or file.format == "parquet"
        size += file.size * _UNPACKING if is_packed else file.size
    if corpus.files[0].format == "tokens":
        size *= 2  # an id may take half its text's bytes
    if corpus.given.max_documents:
        return min(size, corpus.given.max_documents * _BYTES_PER_DOCUMENT)
    return size


def _reason_for_workers(job: Job, evaluations: Sequence[Evaluation]) -> str | None:
    device = device_here(job)
    cores = machine.cores()
    threads = worker_threads(job, device, [cores])
    for evaluation in evaluations:
        if declaration(evaluation.spec(device, threads)).wants_own_process:
            return f"since {evaluation.engine} runs in a process of its own"
    if any(evaluation.checkpoint.given.trust_remote_code for evaluation in evaluations):
        return "so that a model's own code stays out of this process"
    if not is_main_thread():
        return "since other threads share this process's seeds and settings"
    # Some faults on a GPU leave it useless to the process, and so to the models that follow.
    models = {evaluation.checkpoint.name for evaluation in evaluations}
    if device == "gpu" and (count_gpus() > 1 or len(models) > 1):
        return "since there are several GPUs, or several models for one"
    is_wide = any(engine_options.width(evaluation.options) > 1 for evaluation in evaluations)
    workers_that_fit = cores // threads if device == "cpu" else 1
    if is_wide or (job.workers or workers_that_fit) > 1:
        return "since the job has several workers or devices"
    if sum(_seconds(evaluation, device) for evaluation in evaluations) > LONG_SECONDS:
        return "since the job is long"
    # The kernel kills a process that takes too much, and only Ray can go on after that.
    if 2 * max(map(_weight_bytes, evaluations)) > machine.free_memory():
        return "since a model may not fit in memory"
    return None


def _seconds(evaluation: Evaluation, device: str) -> float:
    corpus = evaluation.corpus
    windowing = evaluation.windowing
    size = text_bytes(corpus)
    drawn = corpus.given.sample or (corpus.given.sample_per_domain or 0) * _DOMAINS
    if drawn:
        size = min(size, drawn * _BYTES_PER_DOCUMENT)
    windows = size / _BYTES_PER_TOKEN / windowing.step
    fed = min(windows, windowing.max_windows or windows) * windowing.size
    return fed * evaluation.checkpoint.flops_per_token(windowing.size) / FLOPS[device]


def _weight_bytes(evaluation: Evaluation) -> int:
    if evaluation.keeps_file_types:
        return size_on_disk(evaluation.checkpoint.weights) or 0
    parameters = evaluation.checkpoint.flops_per_token(0) // 2  # each takes two operations a token
    return parameters * (4 if evaluation.dtype == "float32" else 2)
