"""Finds out, before any scoring, whether every node sees the job's local paths."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from ray_eval.cluster.resources import Resources, on_node
from ray_eval.errors import InputError
from ray_eval.evaluation import Evaluation
from ray_eval.files import Location, unseen
from ray_eval.models.sources import folders_of
from ray_eval.store.store import Store

Landmarks = dict[Location, tuple[Location, int]]
"""For each local path of the job, a file that stands for it, and that file's size."""


@contextmanager
def visible_everywhere(
    resources: Resources, store: Store, evaluations: list[Evaluation]
) -> Iterator[Landmarks]:
    """Checks the nodes that are there. Yields the store's landmark, for nodes that join later."""
    # A fresh name, since another node may have an old store of its own at the same path.
    token = store.root / "cache" / f"driver-{uuid.uuid4().hex}"
    of_store = {store.root: (token, 0)} if token.is_local and not resources.is_one_machine else {}
    landmarks = dict(of_store)
    for evaluation in evaluations:
        file = evaluation.corpus.files[-1]
        landmarks[evaluation.corpus.location] = file.location, file.size
        checkpoint = evaluation.checkpoint
        for source in *folders_of(checkpoint.weights), *folders_of(checkpoint.tokenizer):
            name, size = source.sizes[-1]
            landmarks[source.folder] = source.folder / name, size
    try:
        if of_store:
            token.write(b"")
        look, nodes = ray.remote(check_visible), [] if resources.is_one_machine else resources.nodes
        for call in [look.options(**on_node(node)).remote(landmarks) for node in nodes]:
            try:
                ray.get(call)
            except InputError as error:
                raise getattr(error, "cause", error) from None
            except ray.exceptions.RayError:
                continue  # the node has left
        yield of_store
    finally:
        if of_store:
            token.delete()


def check_visible(landmarks: Landmarks) -> None:
    for path, (file, size) in landmarks.items():
        if path.is_local and file.size() != size:
            raise InputError(unseen(path))
