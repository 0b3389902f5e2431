"""The values that pass between the driver and lm-eval's process."""

from typing import NamedTuple

Responses = list[tuple[float, bool]] | list[float]
"""Each request's log-prob and whether greedy decoding gives it. A rolling one has the first."""


class Settings(NamedTuple):
    shots: int | None
    """None leaves each task its own number."""
    seed: int
    is_chat: bool
    limit: int | None
    """How many questions of each task are kept."""


class Group(NamedTuple):
    """A group or a tag that becomes a suite."""

    name: str
    averaged: tuple[str, ...]
    """The metrics that lm-eval averages over its members, counting each once."""


class Aggregate(NamedTuple):
    """A metric of a task or a group."""

    task: str
    metric: str
    members: tuple[str, ...]
    is_by_size: bool
    """Whether a member counts by its number of questions."""
    is_mean: bool
    higher_is_better: bool


class Loaded(NamedTuple):
    """A task, or a group that is pooled, with its data. It becomes one corpus."""

    number: int
    name: str
    source: str
    is_text: bool
    is_pooled: bool
    shots: int
    suites: tuple[Group, ...]
    key: str
    """A hash of lm-eval's version, the data, the settings and the paths of its YAML files."""


class Rendering(NamedTuple):
    """What is known of some requests, beside their text."""

    checksum: str
    grading: str
    """A hash of how they are turned into metrics."""
    files: dict[str, str]
    """The checksum of each file that the task's code read."""
    unanswerable: int
    """The number of questions that have no right choice."""


class Grades(NamedTuple):
    values: dict[str, list[float | None]]
    """Each question's value, for the metrics that are means."""
    aggregates: dict[Aggregate, float | None]
    """All metrics, with their values unless the questions are a sample."""
