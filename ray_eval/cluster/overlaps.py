"""Ray tasks stream the training text past a test set's index."""

import polars as pl
import ray

from ray_eval.cluster import session
from ray_eval.cluster.preparing import ONE_CPU, RETRIES, read_patiently
from ray_eval.cluster.resources import Resources
from ray_eval.cluster.visibility import Landmarks, check_visible, visible_everywhere
from ray_eval.corpus.selection import Batch
from ray_eval.job import Job
from ray_eval.overlaps.search import Search, Stretch
from ray_eval.progress import Progress


def search_on_ray(
    search: Search, stretches: list[Stretch], job: Job, progress: Progress
) -> pl.DataFrame:
    progress.status("Connecting to Ray" if job.address else "Starting Ray")
    with session.connected(job.address):
        resources = Resources(job, progress)
        with visible_everywhere(resources, search.store, []) as of_store:
            file = search.test.files[-1]
            shared = of_store | {file.location: (file.location, file.size)}, ray.put(search)
            progress.status(f"Indexing {search.test.name}")
            next(resources.gather([_index.remote(*shared)], ONE_CPU))
            calls = [_scan.remote(*shared, stretch) for stretch in stretches]
            for done, _ in enumerate(resources.gather(calls, ONE_CPU), start=1):
                progress.status(f"Searching the training text: {done / len(calls):.0%}")
            return pl.DataFrame(
                next(resources.gather([_conclude.remote(*shared, stretches)], ONE_CPU))
            )


@ray.remote(max_retries=RETRIES)
def _index(landmarks: Landmarks, search: Search) -> None:
    check_visible(landmarks)
    search.index()


@ray.remote(max_retries=RETRIES)
def _scan(landmarks: Landmarks, search: Search, stretch: Stretch) -> None:
    read_patiently(landmarks, search.store, Batch(stretch.pieces), lambda: search.scan(stretch))


@ray.remote(max_retries=RETRIES)
def _conclude(landmarks: Landmarks, search: Search, stretches: list[Stretch]) -> pl.DataFrame:
    check_visible(landmarks)
    return search.conclude(stretches)
