"""Finds out, before any scoring, whether every node sees the job's local paths."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ray

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location, unseen
from ray_eval.executors.ray.resources import Resources, on_node
from ray_eval.models.sources import folders_of
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.cache import landmark
from ray_eval.store.store import Store

Landmarks = dict[Location, tuple[Location, int]]
"""For each local path of the job, a file that stands for it, and that file's size."""


@contextmanager
def of_store(store: Store, resources: Resources) -> Iterator[Landmarks]:
    """Yields the store's landmark. Each task and worker checks it, since nodes may join later."""
    if resources.is_one_machine or not store.root.is_local:
        yield {}
    else:
        with landmark(store) as file:
            yield {store.root: (file, 0)}


def check_everywhere(
    resources: Resources, landmarks: Landmarks, evaluations: Sequence[Evaluation]
) -> None:
    if resources.is_one_machine:
        return
    landmarks = dict(landmarks)
    for evaluation in evaluations:
        file = evaluation.corpus.files[-1]
        landmarks[evaluation.corpus.location] = file.location, file.size
        checkpoint = evaluation.checkpoint
        for source in *folders_of(checkpoint.weights), *folders_of(checkpoint.tokenizer):
            name, size = source.sizes[-1]
            landmarks[source.folder] = source.folder / name, size
    check = ray.remote(check_visible)
    calls = [check.options(**on_node(node)).remote(landmarks) for node in resources.nodes]
    for call in calls:
        try:
            ray.get(call)
        except InputError as error:
            raise getattr(error, "cause", error) from None
        except ray.exceptions.RayError:
            continue  # the node has left


def check_visible(landmarks: Landmarks) -> None:
    for path, (file, size) in landmarks.items():
        if path.is_local and file.size() != size:
            raise InputError(unseen(path))
