"""Logs to TensorBoard, in a folder for each run, on a disk or in a bucket."""

import os
from collections.abc import Sequence

from ray_eval.core.files import Location
from ray_eval.report.trackers.event_files import EventFiles
from ray_eval.report.trackers.points import Point, Tracker
from ray_eval.store.store import Store
from ray_eval.store.tracking import tensorboard_folder


class TensorBoard(Tracker):
    def __init__(self, store: Store) -> None:
        folder = os.environ.get("TENSORBOARD_LOGGING_DIR")  # Transformers reads this too
        self.destination = folder
        self._folder = Location.parse(folder) if folder else tensorboard_folder(store)
        self._runs: dict[str, EventFiles] = {}

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        self._files(run, key).change(added=points)

    def withdraw(self, run: str, key: str, points: Sequence[Point]) -> bool:
        self._files(run, key).change(removed=points)
        return True

    def _files(self, run: str, key: str) -> EventFiles:
        folder = "/".join(part.replace("..", "__") for part in run.split("/") if part.strip("."))
        return self._runs.setdefault(run, EventFiles(self._folder / (folder or key)))
