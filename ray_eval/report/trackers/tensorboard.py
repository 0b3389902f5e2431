"""Writes TensorBoard's event files, each whole, so that a bucket serves as well as a disk."""

import io
import os
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ray_eval.core.files import Location
from ray_eval.report.trackers.points import Point, Tracker
from ray_eval.store.store import Store
from ray_eval.store.tracking import tensorboard_folder


class TensorBoard(Tracker):
    def __init__(self, store: Store) -> None:
        folder = os.environ.get("TENSORBOARD_LOGGING_DIR")  # Transformers reads this too
        self.destination = folder
        self._folder = Location.parse(folder) if folder else tensorboard_folder(store)

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        content = io.BytesIO()
        writer = RecordWriter(content)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for step, created_at, values in points:
            scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
            event = Event(
                wall_time=created_at.timestamp(), step=step, summary=Summary(value=scalars)
            )
            writer.write(event.SerializeToString())
        folder = "/".join(part.replace("..", "__") for part in run.split("/") if part.strip("."))
        # TensorBoard reads a run's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.ray-eval"
        (self._folder / (folder or key) / name).write(content.getvalue())
