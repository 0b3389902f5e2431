"""Finds out, before any scoring, whether every node sees the job's local paths."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from ray_eval.cluster.resources import Resources, on_node
from ray_eval.errors import InputError
from ray_eval.evaluation import Evaluation
from ray_eval.files import Location
from ray_eval.models import FolderSource
from ray_eval.store.store import Store

Landmarks = dict[Location, tuple[Location, int]]
"""For each local path of the job, a file that stands for it, and that file's size."""


@contextmanager
def visible_everywhere(
    resources: Resources, store: Store, evaluations: list[Evaluation]
) -> Iterator[Landmarks]:
    """Checks the nodes that are there. Yields what workers check on nodes that join later."""
    if resources.is_one_machine:
        yield {}
        return
    # A fresh name, since another node may have an old store of its own at the same path.
    token = store.root / "cache" / f"driver-{uuid.uuid4().hex}"
    lasting: Landmarks = {store.root: (token, 0)}
    corpora: Landmarks = {}
    for evaluation in evaluations:
        file = evaluation.corpus.files[-1]
        corpora[evaluation.corpus.location] = file.location, file.size
        for source in evaluation.checkpoint.weights, evaluation.checkpoint.tokenizer:
            if isinstance(source, FolderSource):
                name, size = source.sizes[-1]
                lasting[source.folder] = source.folder / name, size
    try:
        if token.is_local:
            token.write(b"")
        look = ray.remote(check_visible)
        calls = [look.options(**on_node(n)).remote(lasting | corpora) for n in resources.nodes]
        for call in calls:
            try:
                ray.get(call)
            except InputError as error:
                raise getattr(error, "cause", error) from None
            except ray.exceptions.RayError:
                continue  # the node has left
        yield lasting
    finally:
        if token.is_local:
            token.delete()


def check_visible(landmarks: Landmarks) -> None:
    for path, (file, size) in landmarks.items():
        if path.is_local and file.size() != size:
            raise InputError(
                f"The node {socket.gethostname()} does not see {path} as the driver does. Put it "
                "on storage that every node mounts at that path, or in a bucket (s3:// or gs://)."
            )
