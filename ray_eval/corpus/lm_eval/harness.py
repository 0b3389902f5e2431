"""Keeps lm-eval in a process of its own, since tasks print, seed generators and import freely."""

import tempfile
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from ray_eval.core.child import Child
from ray_eval.core.errors import InputError
from ray_eval.corpus.lm_eval.exchange import Grades, Loaded, Rendering, Responses, Settings

_OLDEST = {"lm_eval": (0, 4, 13), "datasets": (4,)}  # Before 4, a data set's script could run.


class Harness:
    """Its process ends when the last corpus that it loaded is dropped."""

    def __init__(self) -> None:
        _check_installed()
        self._scratch = tempfile.TemporaryDirectory(prefix="ray-eval-")
        self._child = Child("lm-eval", _Start(self._scratch.name))

    def load(self, name: str, settings: Settings) -> list[Loaded]:
        """Takes the name of a task, a group or a tag, or the absolute path of its YAML file."""
        return list(self._child.call("load", name, settings))

    def render(self, loaded: Loaded) -> tuple[bytes, Rendering]:
        """Returns a line of JSON for each question."""
        content, rendering = self._child.call("render", loaded.number)
        return content, rendering

    def grade(self, number: int, responses: dict[int, Responses], is_sample: bool) -> Grades:
        grades: Grades = self._child.call("grade", number, responses, is_sample)
        return grades

    def __reduce__(self) -> tuple[Any, ...]:
        """It stays with the driver. A worker gets None."""
        return type(None), ()


@dataclass(frozen=True)
class Grader:
    """Turns one corpus's log-probs into its task's own metrics. It works in the driver alone."""

    harness: Harness
    loaded: Loaded

    def grade(self, responses: dict[int, Responses], is_sample: bool) -> Grades:
        """Takes them by the questions' numbers."""
        return self.harness.grade(self.loaded.number, responses, is_sample)


@dataclass(frozen=True)
class _Start:
    scratch: str

    def __call__(self) -> object:
        from ray_eval.corpus.lm_eval.inside.session import Session

        return Session(self.scratch)


def _check_installed() -> None:
    for name, oldest in _OLDEST.items():
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            version = "0"
        if tuple(int(part) for part in version.split(".") if part.isdigit()) < oldest:
            raise InputError(
                f"A task of lm-eval needs {name} {'.'.join(map(str, oldest))} or later. Install "
                "the extra ray-eval[lm-eval]."
            )
