"""A worker's device and threads. Both executors go by this, since the sums' bits depend on it."""

from collections.abc import Sequence

from ray_eval.engines.hardware import count_gpus
from ray_eval.spec.job import Job

TOO_SMALL = "Lower tensor_parallel_size or threads, or use another device or cluster."


def device_here(job: Job) -> str:
    return job.device if job.device != "auto" else "gpu" if count_gpus() else "cpu"


def worker_threads(job: Job, device: str, cores_by_node: Sequence[int]) -> int:
    fair_share = min(*cores_by_node, sum(cores_by_node) // (job.workers or 1)) or 1
    return job.threads or (fair_share if device == "cpu" else 1)
