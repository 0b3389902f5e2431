"""Answers the driver's calls, and words the errors of a task's own code."""

import functools
import hashlib
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import numpy as np
from datasets.exceptions import DatasetGenerationError
from lm_eval import defaults, utils

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.fingerprints import digest, release
from ray_eval.corpus.lm_eval.exchange import Grades, Group, Loaded, Rendering, Responses, Settings
from ray_eval.corpus.lm_eval.inside.finding import find
from ray_eval.corpus.lm_eval.inside.members import Member
from ray_eval.corpus.lm_eval.inside.private import load_afresh
from ray_eval.corpus.lm_eval.inside.sources import Sources
from ray_eval.corpus.lm_eval.inside.units import Unit, units_of
from ray_eval.spec.job import LM_EVAL


class _Held(NamedTuple):
    unit: Unit
    folders: set[Path]
    random_states: tuple[Any, Any]
    """Python's and numpy's after loading, from which lm-eval goes on to render."""


class Session:
    def __init__(self, scratch: str) -> None:
        sys.dont_write_bytecode = True  # in a task's folder
        load_afresh(scratch)
        # lm-eval compiles a template for each question, which is most of its time to render.
        utils.env.from_string = functools.lru_cache(1024)(utils.env.from_string)
        self._sources = Sources()
        self._held: list[_Held] = []

    def load(self, name: str, settings: Settings) -> list[Loaded]:
        with _naming_errors(LM_EVAL + name, InputError):
            with self._sources.ignoring():
                manager, key, files = find(name)
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            found = manager.load([key])
            states = random.getstate(), np.random.get_state()
            members = {task: Member(one, settings) for task, one in found["tasks"].items()}
        is_tag = key not in found["groups"] and key not in members
        if key in found["groups"]:
            units = list(units_of(found["groups"][key], members))
        else:
            are_alike = len({member.is_text for member in members.values()}) == 1
            suites = (Group(key, ()),) if is_tag and are_alike else ()
            units = [Unit(task, [member], suites) for task, member in members.items()]

        loaded = []
        for unit in units:
            # A group may change its members' keys, so they are not the tasks of those names.
            source = unit.name if is_tag else name if unit.name == key else f"{name}#{unit.name}"
            loaded.append(_as_loaded(unit, len(self._held), LM_EVAL + source, settings, files))
            self._held.append(_Held(unit, {file.parent for file in files}, states))
        return loaded

    def render(self, number: int) -> tuple[bytes, Rendering]:
        unit, folders, (of_python, of_numpy) = self._held[number]
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        with _naming_errors(LM_EVAL + unit.name, InputError):
            content, grading, unanswerable = unit.render()
        checksum = hashlib.sha256(content).hexdigest()[:32]
        return content, Rendering(checksum, grading, self._sources.checksums(folders), unanswerable)

    def grade(self, number: int, responses: dict[int, Responses], is_sample: bool) -> Grades:
        unit = self._held[number].unit
        with _naming_errors(LM_EVAL + unit.name, EvaluationError):
            return unit.grade(responses, is_sample)


def _as_loaded(
    unit: Unit, number: int, source: str, settings: Settings, files: set[Path]
) -> Loaded:
    is_text = unit.members[0].is_text
    shots = 0 if is_text else max(member.shots for member in unit.members)
    settings = settings._replace(shots=shots, seed=settings.seed if shots else 0)
    data = [[member.name, member.shots, member.data_hash] for member in unit.members]
    return Loaded(
        number=number,
        name=unit.name,
        source=source,
        is_text=is_text,
        is_pooled=unit.pooled is not None,
        shots=shots,
        suites=unit.suites,
        key=digest(
            [lm_eval.__version__, release(), source, settings, data, sorted(map(str, files))]
        ),
    )


@contextmanager
def _naming_errors(source: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # A task is a program, and can fail in any way.
        raise kind(_worded(source, error)) from None


def _worded(source: str, error: BaseException) -> str:
    """Names the task, and the last line of its own code that ran."""
    task = None
    place = ""
    is_of_data = False
    for frame, line in traceback.walk_tb(error.__traceback__):
        holder = frame.f_locals.get("self")
        task = holder if isinstance(holder, lm_eval.api.task.Task) else task
        is_of_data |= holder is task and frame.f_code.co_name == "download"
        module = frame.f_globals.get("__name__", "")
        if module.startswith("/") or (
            module.startswith("lm_eval.tasks.") and module.count(".") > 2
        ):
            place = f" at {Path(frame.f_code.co_filename)}, line {line}"
    name = getattr(getattr(task, "config", None), "task", None)
    opening = f"{source}, in {name}" if name and not source.endswith(f":{name}") else source
    if is_of_data and task and (not place or isinstance(error, OSError)):
        if isinstance(error, DatasetGenerationError):  # Its own words say nothing.
            error = error.__cause__ or error
        return (
            f"{opening}: cannot load its data set {task.DATASET_PATH} ({summarize(error)}). Check "
            "the network and HF_TOKEN, or the task's data_files, which are found from the current "
            "folder. A data set's own script is never run."
        )
    return f"{opening}: the task failed{place} ({summarize(error)}). Fix its code, YAML or data."
