"""Finds the measures, so that a new one need not be listed anywhere."""

import functools
import importlib
from pathlib import Path

from ray_eval.engines.base import Ability
from ray_eval.measures.base import Measure
from ray_eval.measures.loss import Loss
from ray_eval.spec.job import Job
from ray_eval.store.records import Result


def measures_for(job: Job, result: Result | None = None) -> list[Measure]:
    """Returns those that the job asks for, and those that the stored result has."""
    measures = [kind.covering(job, result) for kind in _kinds()]
    return [measure for measure in measures if measure]


def needs_of(job: Job) -> dict[Ability, str]:
    """Returns what an engine must be able to do for the job, and for which measure."""
    return {kind.needs: kind.title for kind in _kinds() if kind.needs and kind.is_asked_by(job)}


def _kinds() -> list[type[Measure]]:
    """Lists them in a fixed order, which the names of shards' folders follow."""
    _import_all()
    return sorted(Measure.__subclasses__(), key=lambda kind: (kind is not Loss, kind.__name__))


@functools.cache
def _import_all() -> None:
    here = Path(__file__).parent
    for file in *here.glob("[!_]*.py"), *here.glob("*/measure.py"):
        importlib.import_module(
            ".".join([__package__, *file.relative_to(here).with_suffix("").parts])
        )
