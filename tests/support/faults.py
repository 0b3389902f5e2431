"""An engine that keeps a log, and misbehaves on cue wherever it is loaded."""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ray_eval.engines.catalog import load_engine
from ray_eval.store.shard_reader import ShardReader
from tests.support.engines import Formula, scrambled_loss
from tests.support.processes import wait_until

IN_FLIGHT = 2  # shards a worker


@dataclass
class Script:
    """Stands in for `load_engine`. Its folder is how the workers and the test talk."""

    folder: Path
    cues: dict = field(default_factory=dict)
    """What to do at the n-th call of the whole job, counted from 0."""
    poison: str | None = None
    """What to do at any window that holds a '!'."""
    least_halvings: int = 0
    too_large: str | None = None
    """A model that runs out of memory whatever its batches."""
    notes_reads: bool = False
    seconds: float = 0.05
    is_real: bool = False
    can_swap: bool = True
    swaps_fail: bool = False

    def __call__(self, spec):
        self.note("load", model=spec.model)
        if self.notes_reads:
            read = ShardReader.read

            def noted_read(*arguments):
                filled = read(*arguments)
                self.note("read")
                return filled

            ShardReader.read = noted_read  # in a worker's process, which ends with the job
        return _Scripted(self, spec, load_engine(spec) if self.is_real else Formula(scrambled_loss))

    def note(self, event, **facts):
        facts |= {
            "event": event,
            "pid": os.getpid(),
            "thread": threading.get_ident(),
            "node": os.environ.get("TEST_NODE"),
            "at": time.time(),
        }
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "log").open("a") as log:
            log.write(json.dumps(facts) + "\n")

    def events(self, event):
        log = self.folder / "log"
        *lines, _unfinished = (log.read_text() if log.exists() else "").split("\n")
        entries = map(json.loads, lines)
        return [entry for entry in entries if entry["event"] == event]

    def scored_again(self):
        shards = [entry["shard"] for entry in self.events("score")]
        return len(shards) - len(set(shards))

    def lost_only_what_was_in_flight(self, lost_workers):
        return lost_workers <= self.scored_again() <= lost_workers * IN_FLIGHT

    def wait_for_hold(self, count=1):
        return wait_until(lambda: self.events("hold")[count - 1 :])[0]

    def release(self):
        (self.folder / "released").touch()


class _Scripted:
    def __init__(self, script, spec, engine):
        self.script, self.spec, self.engine, self.is_dead = script, spec, engine, False
        self.method, self.hardware = engine.method, engine.hardware
        self.can_swap = script.can_swap and engine.can_swap

    def swap(self, spec):
        if self.script.swaps_fail:
            raise ValueError("these weights do not fit")
        self.script.note("load", model=spec.model)
        self.spec = spec
        if self.script.is_real:
            self.engine.swap(spec)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def score(self, windows):
        script, ids = self.script, np.concatenate([window.ids for window in windows])
        script.note("score", shard=zlib.crc32(ids), model=self.spec.model)
        action = script.poison if ord("!") in ids else script.cues.get(self._next_call())
        self.is_dead |= action == "die"
        if self.is_dead:
            raise RuntimeError("the engine is dead")
        if self.spec.halvings < script.least_halvings or self.spec.model == script.too_large:
            np.empty(2**60, np.uint8)
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action in ("hold", "hold-then-die"):
            script.note("hold")
            wait_until((script.folder / "released").exists, seconds=600)
        if action == "hold-then-die":
            raise RuntimeError("a rank is gone")
        time.sleep(script.seconds)
        return self.engine.score(windows)

    def _next_call(self):
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (self.script.folder / f"call-{number}").touch(exist_ok=False)
                break
        return number
