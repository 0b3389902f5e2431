"""A worker's device and threads. Both executors go by this, since the sums' bits depend on it."""

from collections.abc import Sequence

from ray_eval.engines.hardware import count_gpus
from ray_eval.spec.job import Job

TOO_SMALL = "Lower tensor_parallel_size or threads, or use another device or cluster."


def device_here(job: Job) -> str:
    if job.device != "auto":
        return job.device
    return "gpu" if count_gpus() else "cpu"


def worker_threads(job: Job, device: str, cores_by_node: Sequence[int]) -> int:
    if job.threads:
        return job.threads
    if device != "cpu":
        return 1
    fair_share = sum(cores_by_node) // (job.workers or 1)
    return max(min(fair_share, *cores_by_node), 1)
