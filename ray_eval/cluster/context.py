"""What each step of a job on a cluster has at hand."""

from dataclasses import dataclass

from ray_eval.cluster.resources import Resources
from ray_eval.cluster.visibility import Landmarks
from ray_eval.job import Job
from ray_eval.models.cache import CheckpointCache
from ray_eval.progress import Progress
from ray_eval.store.store import Store


@dataclass(frozen=True)
class Context:
    job: Job
    store: Store
    resources: Resources
    landmarks: Landmarks
    progress: Progress

    @property
    def cache(self) -> CheckpointCache:
        return CheckpointCache(self.job.checkpoint_cache_gb, self.job.patience)
