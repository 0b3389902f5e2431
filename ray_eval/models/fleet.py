"""All of a job's models: those that can be scored, those that must wait, and the broken."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ray_eval.core.errors import BrokenModel, InputError, summarize
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.finding import Outlines, find_checkpoint
from ray_eval.models.patterns import is_glob, members_of
from ray_eval.models.readiness import what_it_lacks
from ray_eval.spec.job import MAX_EVALUATIONS, Job, Model, evaluations_per_model, name_of


class NothingMatches(InputError):
    """Which is no mistake, to a job that waits for checkpoints."""


class Absent(NamedTuple):
    """A model that is not scored tonight."""

    model: str
    outcome: Literal["waiting", "failed"]
    reason: str


@dataclass(frozen=True)
class Fleet:
    checkpoints: list[Checkpoint]
    """A gate's reference comes first, and then the newest of each series."""
    absent: list[Absent]


def find_fleet(job: Job, cache: CheckpointCache, outlines: Outlines) -> Fleet:
    """Raises for a name that is wrong, and for a broken model if it is the only one named."""
    wanted: list[tuple[Model, bool]] = []
    absent = []
    for entry in job.models:
        if not (members := members_of(entry)):
            absent.append(Absent(name_of(entry), "waiting", "nothing matches it"))
        wanted += zip(members, itertools.repeat(is_glob(entry.source)))
    if (count := len(wanted) * evaluations_per_model(job)) > MAX_EVALUATIONS:
        raise InputError(
            f"The job has {count:,} evaluations, and may have {MAX_EVALUATIONS:,}. Divide it."
        )
    if not wanted or (job.gate and absent):
        raise NothingMatches(f"No model matches {absent[0].model}. Check the pattern.")

    def find(model: Model, is_match: bool) -> Checkpoint | Absent:
        try:
            if (is_match or model.marker) and (lack := what_it_lacks(model)):
                return Absent(name_of(model), "waiting", lack)
            return replace(find_checkpoint(model, cache, outlines), is_match=is_match)
        except (InputError, OSError) as error:
            is_broken = isinstance(error, BrokenModel | OSError)
            if not (is_match or (is_broken and len(wanted) > 1)):
                raise
            return Absent(name_of(model), "failed", summarize(error))

    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(find, *one) for one in wanted]
        try:
            found = [call.result() for call in calls]
        finally:
            pool.shutdown(cancel_futures=True)
    absent += [one for one in found if isinstance(one, Absent)]
    checkpoints = _newest_first([one for one in found if isinstance(one, Checkpoint)])
    if not job.gate:
        return Fleet(checkpoints, absent)
    for model, _, reason in absent:
        raise InputError(f"A gate judges all its candidates, and {model} is not ready: {reason}")
    return Fleet([find_checkpoint(job.gate.reference, cache, outlines), *checkpoints], [])


def _newest_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The newest of every series comes before the second newest of any."""
    seen, ages = Counter[str](), {}
    for checkpoint in sorted(checkpoints, key=lambda one: -(one.given.step or 0)):
        if series := checkpoint.given.series:
            ages[id(checkpoint)] = seen[series]
            seen[series] += 1
    return sorted(checkpoints, key=lambda checkpoint: ages.get(id(checkpoint), 0))
