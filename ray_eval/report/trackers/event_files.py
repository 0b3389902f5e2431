"""Keeps one run's curves in TensorBoard's event files, so that both of its loaders show them all.

The default loader takes a step that goes back for a restart, and drops the curve from there on.
The Python loader draws points in the order in which they were written, and drops them only at a
restart that is marked. So a late point is written as a restart, with all later points after it.
"""

import contextlib
import fcntl
import io
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from ray_eval.core.files import Location
from ray_eval.report.trackers.points import Point

_SUFFIX = ".ray-eval"
# TensorBoard keeps every file open. A bucket cannot append, so it gets a file for each change.
_FILES_IN_A_BUCKET = 100
_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_FOOTER_BYTES = 4

_Curves = dict[int, dict[str, tuple[float, float]]]
"""Holds the time and the value of each point, by its step and its curve."""


class EventFiles:
    """Other evaluators and jobs may write to the same run."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._bytes_read: dict[str, int] = {}
        self._last_steps: dict[str, int] = {}  # by curve

    def change(self, added: Sequence[Point] = (), removed: Sequence[Point] = ()) -> None:
        """Adds and removes points. One that is added replaces any at its step."""
        with self._locked():
            listed = self._folder.files()
            files = {name: size for name, size in listed.items() if name.endswith(_SUFFIX)}
            is_shared = any("tfevents" in name for name in listed.keys() - files.keys())
            self._catch_up(files)

            events = [_event(step, at.timestamp(), values) for step, at, values in added]
            starts = [event.step for event in events if self._note(event)]
            starts += [point.step for point in removed]
            has_too_many = len(files) > (1 if self._folder.is_local else _FILES_IN_A_BUCKET)
            if has_too_many:
                starts.append(0)
            if starts:
                curves = _curves(event for name in files for event in self._read(name)[0])
                start = _remove(removed, curves, min(starts))
                earlier = [event for event in events if event.step < start]
                later = _events(_curves(events, curves), start)
                events = earlier + _restart(start, is_shared) + later

            self._write(events, files)
            # The last one stays, since the Python loader stalls if its current file goes.
            for name in list(files)[:-1] if has_too_many else ():
                (self._folder / name).delete()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._folder.is_local:
            yield
            return
        Path(self._folder.path).mkdir(parents=True, exist_ok=True)
        with Path(self._folder.path, ".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # some shared file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _catch_up(self, files: dict[str, int]) -> None:
        if any(files.get(name, -1) < read for name, read in self._bytes_read.items()):
            self._bytes_read.clear()
            self._last_steps.clear()
        for name, size in files.items():
            read = self._bytes_read.get(name, 0)
            if size > read:
                events, self._bytes_read[name] = self._read(name, read)
                for event in events:
                    self._note(event)

    def _note(self, event: Event) -> bool:
        """Follows where each curve ends. Returns whether the event comes late on any."""
        last = self._last_steps
        if event.HasField("session_log"):
            last.update({tag: min(step, event.step - 1) for tag, step in last.items()})
        tags = [value.tag for value in event.summary.value]
        is_late = any(last.get(tag, -1) >= event.step for tag in tags)
        last.update({tag: max(last.get(tag, -1), event.step) for tag in tags})
        return is_late

    def _read(self, name: str, start: int = 0) -> tuple[list[Event], int]:
        """Returns the events from a place on, and where the last whole one ends."""
        with (self._folder / name).open() as file:
            file.seek(start)
            content = file.read()
        events = []
        at = 0
        while at + _HEADER.size <= len(content):
            length, checksum = _HEADER.unpack_from(content, at)
            end = at + _HEADER.size + length
            is_whole = end + _FOOTER_BYTES <= len(content)
            if not is_whole or checksum != masked_crc32c(content[at : at + 8]):
                break
            try:
                events.append(Event.FromString(content[at + _HEADER.size : end]))
            except DecodeError:
                break
            at = end + _FOOTER_BYTES
        return events, start + at

    def _write(self, events: list[Event], files: dict[str, int]) -> None:
        last = max(files, default="")
        # Nothing could be read behind a record that a crash has cut short.
        if self._folder.is_local and last and self._bytes_read.get(last) == files[last]:
            with Path(self._folder.path, last).open("ab") as file:
                file.write(_records(events))
                file.flush()
                os.fsync(file.fileno())
            return
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # TensorBoard reads a run's files in the order of their names.
        name = max(f"events.out.tfevents.{time.time():.6f}", last)
        (self._folder / f"{name}{_SUFFIX}").write(_records([version, *events]))


def _event(step: int, wall_time: float, values: dict[str, float]) -> Event:
    scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
    return Event(wall_time=wall_time, step=step, summary=Summary(value=scalars))


def _restart(step: int, is_shared: bool) -> list[Event]:
    """Marks a restart twice, since the Python loader ignores a run's first mark.

    It would drop another program's curves too, so beside those the mark is one that only we read.
    """
    mark = SessionLog(status=SessionLog.STOP if is_shared else SessionLog.START)
    return [Event(wall_time=time.time(), step=step, session_log=mark)] * 2


def _curves(events: Iterable[Event], earlier: _Curves | None = None) -> _Curves:
    curves = earlier or {}
    for event in events:
        if event.HasField("session_log"):
            curves = {step: points for step, points in curves.items() if step < event.step}
        for value in event.summary.value:
            curves.setdefault(event.step, {})[value.tag] = event.wall_time, value.simple_value
    return curves


def _remove(points: Sequence[Point], curves: _Curves, start: int) -> int:
    """Returns the step to restart from. The default loader cuts a curve only at a point."""
    tags: set[str] = set()
    for step, _, values in points:
        tags.update(values)
        for tag in values:
            curves.get(step, {}).pop(tag, None)
    last_kept: dict[str, int] = {}
    for step in sorted(step for step in curves if step < start):
        last_kept |= dict.fromkeys(tags & curves[step].keys(), step)
    return min([start, *last_kept.values()])


def _events(curves: _Curves, start: int) -> list[Event]:
    events = []
    for step in sorted(step for step in curves if step >= start):
        by_time: dict[float, dict[str, float]] = defaultdict(dict)
        for tag, (wall_time, value) in curves[step].items():
            by_time[wall_time][tag] = value
        events += [_event(step, wall_time, values) for wall_time, values in by_time.items()]
    return events


def _records(events: list[Event]) -> bytes:
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()
