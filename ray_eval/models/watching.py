"""Notices the checkpoints that land, or change, under a job's globs."""

import time
from collections import deque
from collections.abc import Collection, Sequence

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.models.patterns import members_of
from ray_eval.spec.job import Model, name_of

DISK_SECONDS, BUCKET_SECONDS, HUB_SECONDS = 2, 15, 120
_SCORED_PER_LOOK = 16  # so that a look at a bucket costs the same however long the run is


class Watcher:
    def __init__(self, entries: Sequence[Model]) -> None:
        self._entries, self._scored = entries, deque[str]()
        self._seen: dict[str, object] = {}
        self._handled = self._seen = self._look()
        pauses = (BUCKET_SECONDS if "://" in one.source else DISK_SECONDS for one in entries)
        self._pause = HUB_SECONDS if any(one.revisions for one in entries) else max(pauses)

    def wait(self, scored: Collection[str], at_most: float = float("inf")) -> None:
        """Until a checkpoint is new and has stopped changing. `scored` names those with results."""
        self._scored, give_up = deque(scored), time.monotonic() + at_most
        while time.monotonic() < give_up:
            time.sleep(self._pause)
            before, self._seen = self._seen, self._look()
            still = {name: one for name, one in self._seen.items() if before.get(name) == one}
            if any(self._handled.get(name) != stamp for name, stamp in still.items()):
                break
        self._handled = self._seen

    def _look(self) -> dict[str, object]:
        self._scored.rotate(_SCORED_PER_LOOK)
        resting = set(list(self._scored)[_SCORED_PER_LOOK:]) & self._seen.keys()
        try:
            members = {name_of(one): one for entry in self._entries for one in members_of(entry)}
            return {n: self._seen[n] if n in resting else _stamp(one) for n, one in members.items()}
        except (OSError, InputError):  # an outage, or a checkpoint that is being deleted
            return self._seen


def _stamp(model: Model) -> object:
    """It changes when any of the model's files does."""
    place = Location.parse(model.source)
    if not model.source:
        return ()
    if place.is_folder():
        return place.stamps()
    marker = model.marker and place.parent / model.marker.replace("{name}", place.name)
    info = place.filesystem.get_file_info(place.path)
    return info.size, info.mtime_ns, marker and marker.exists()
