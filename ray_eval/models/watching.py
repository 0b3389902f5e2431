"""Notices the checkpoints that land, or change, under a job's globs."""

import time
from collections import deque
from collections.abc import Collection, Sequence

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.models.patterns import members_of
from ray_eval.models.readiness import marker_of
from ray_eval.spec.job import Model, name_of

DISK_SECONDS = 2
BUCKET_SECONDS = 15
HUB_SECONDS = 120
_SCORED_PER_POLL = 16  # so that polling a bucket costs the same however long the run is

Stamps = dict[str, object]
"""For each model by name, a value that changes when any of its files does."""


class Watcher:
    def __init__(self, entries: Sequence[Model]) -> None:
        self._entries = entries
        self._pause = max(_seconds_between_polls(entry) for entry in entries)
        self._scored: deque[str] = deque()
        self._stamps: Stamps = {}
        self._poll()
        self._handled = self._stamps

    def wait(self, scored: Collection[str], at_most: float = float("inf")) -> None:
        """Waits until a new checkpoint has stopped changing. `scored` names those with results."""
        self._scored = deque(scored)
        give_up = time.monotonic() + at_most
        while time.monotonic() < give_up:
            time.sleep(self._pause)
            before = self._stamps
            self._poll()
            if any(
                stamp == before.get(name) and stamp != self._handled.get(name)
                for name, stamp in self._stamps.items()
            ):
                break
        self._handled = self._stamps

    def _poll(self) -> None:
        """Takes new stamps of all models that have no result, and in turn of a few that have."""
        self._scored.rotate(_SCORED_PER_POLL)
        skipped = set(list(self._scored)[_SCORED_PER_POLL:]) & self._stamps.keys()
        stamps = {}
        try:
            for entry in self._entries:
                for model in members_of(entry):
                    name = name_of(model)
                    stamps[name] = self._stamps[name] if name in skipped else _stamp(model)
        except (OSError, InputError):  # an outage, or a checkpoint that is being deleted
            return
        self._stamps = stamps


def _seconds_between_polls(entry: Model) -> float:
    if entry.revisions:
        return HUB_SECONDS
    return BUCKET_SECONDS if "://" in entry.source else DISK_SECONDS


def _stamp(model: Model) -> object:
    if not model.source:
        return ()
    place = Location.parse(model.source)
    if place.is_folder():
        return place.stamps()
    marker = marker_of(model)
    info = place.filesystem.get_file_info(place.path)
    return info.size, info.mtime_ns, marker and marker.exists()
