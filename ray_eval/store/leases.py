"""Keeps `clean` and `forget` apart from the jobs that use a store.

A bucket has no locks. So each side writes a file, its lease, and then looks for the other's: of two
that begin at once, at least one sees the other. A lease lapses when its process is killed.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray_eval.core import machine
from ray_eval.core.errors import InputError
from ray_eval.store import layout
from ray_eval.store.files import StoreError, StoreFiles
from ray_eval.store.layout import StorePath

RENEW_SECONDS = 15
LAPSE_SECONDS = 120
_POLL_SECONDS = 1
_JOB = "job"
_DELETING = "deleting"


@contextmanager
def using(store: StoreFiles) -> Iterator[None]:
    """Nothing is deleted during the block. It first waits for a deletion that has begun."""
    with _leased(store, _JOB) as own:
        give_up = time.monotonic() + store.patience
        while others := _live(store, _DELETING, own):
            if time.monotonic() >= give_up:
                raise StoreError(
                    f"`clean` or `forget` is at work in {store.root} ({others[0]}). Run the "
                    "job again when it has ended."
                )
            time.sleep(_POLL_SECONDS)
        yield


@contextmanager
def deleting(store: StoreFiles) -> Iterator[None]:
    """No job uses the store during the block. It refuses if one does."""
    with _leased(store, _DELETING) as own:
        jobs = _live(store, _JOB, own)
        if jobs:
            raise InputError(
                f"A job is using {store.root} ({jobs[0]}), so nothing was deleted. Try again when "
                f"it has ended, or {LAPSE_SECONDS} s after it was killed on another machine."
            )
        yield


@contextmanager
def _leased(store: StoreFiles, kind: str) -> Iterator[StorePath]:
    file = layout.lease(f"{kind}-{uuid.uuid4().hex}")
    content = json.dumps(machine.this_process()).encode()
    impatient = replace(store, patience=0)  # an outage is for the job itself to wait out
    has_ended = threading.Event()

    def renew() -> None:
        while not has_ended.wait(RENEW_SECONDS):
            with contextlib.suppress(StoreError):
                impatient.write(file, content)

    store.write(file, content)
    renewing = threading.Thread(target=renew, daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits
            renewing.start()
        yield file
    finally:
        has_ended.set()
        if renewing.is_alive():
            renewing.join()
        with contextlib.suppress(StoreError):
            impatient.delete(file)


def _live(store: StoreFiles, kind: str, own: StorePath) -> list[machine.Process]:
    """Returns who holds a lease of this kind, and deletes those that have lapsed."""
    renewed = {layout.lease(name): at for name, at in store.times(layout.lease()).items()}
    live = []
    for file in renewed:
        content = store.read(file) if file.startswith(layout.lease(kind)) else None
        if not content:
            continue
        holder = machine.Process(*json.loads(content))
        if holder.is_here:
            holds = holder.is_running
        else:  # by the store's clock, since those of two machines may differ
            holds = renewed.get(own, 0) - renewed[file] < LAPSE_SECONDS
        if holds:
            live.append(holder)
        else:
            store.delete(file)
    return live
