"""All of a job's models: those that can be scored, those that must wait, and the broken."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ray_eval.core.errors import BrokenModel, InputError, summarize
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.cache_types import check_cache_types, with_cache_types
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.finding import Outlines, find_checkpoint
from ray_eval.models.gguf_config import NoLanguageModel
from ray_eval.models.patterns import in_named_series, is_glob, members_of, without_later_parts
from ray_eval.models.readiness import why_unfinished
from ray_eval.models.servers import find_server
from ray_eval.spec.job import MAX_EVALUATIONS, Job, Model, evaluations_per_model, is_served, name_of


class NothingMatches(InputError):
    """A glob matches no model, which is no mistake in a job that waits for checkpoints."""


class Absent(NamedTuple):
    """A model that this run does not score."""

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
    cache_types = job.gate.cache_types if job.gate else ()
    check_cache_types(cache_types)
    wanted: list[tuple[Model, bool]] = []
    absent = []
    for entry in without_later_parts(job.models):
        members = members_of(entry)
        if not members:
            absent.append(Absent(name_of(entry), "waiting", "nothing matches it"))
        is_match = is_glob(entry.source)
        wanted += [(member, is_match) for member in members]
    count = len(wanted) * evaluations_per_model(job) * (len(cache_types) or 1)
    if count > MAX_EVALUATIONS:
        raise InputError(
            f"The job has {count:,} evaluations, and may have {MAX_EVALUATIONS:,}. Divide it."
        )
    if not wanted or (job.gate and absent):
        raise NothingMatches(f"No model matches {absent[0].model}. Check the pattern.")

    def find(model: Model, is_match: bool) -> Checkpoint | Absent | None:
        try:
            if is_served(model):
                return find_server(model, job.patience, is_candidate=bool(job.gate))
            reason = why_unfinished(model) if is_match or model.marker else None
            if reason:
                return Absent(name_of(model), "waiting", reason)
            return replace(find_checkpoint(model, cache, outlines), is_match=is_match)
        except (InputError, OSError) as error:
            if isinstance(error, NoLanguageModel) and len(wanted) > 1:
                return None  # a glob over a folder of quants finds these too
            is_broken = isinstance(error, BrokenModel | OSError)
            if is_match or (is_broken and len(wanted) > 1):
                return Absent(name_of(model), "failed", summarize(error))
            raise

    with ThreadPoolExecutor(8) as pool:  # its `map` cancels the rest after an error
        found = list(pool.map(lambda pair: find(*pair), wanted))
    if not any(found):
        raise NothingMatches(f"{name_of(job.models[0])} matches no language model. Check it.")
    absent += [one for one in found if isinstance(one, Absent)]
    checkpoints = _newest_first([one for one in found if isinstance(one, Checkpoint)])
    # Only now, so that checkpoints that are listed by name stay in the job's order.
    checkpoints = [replace(one, given=in_named_series(one.given)) for one in checkpoints]
    if not job.gate:
        return Fleet(checkpoints, absent)
    if absent:
        model, _, reason = absent[0]
        raise InputError(f"A gate judges all its candidates, and {model} is not ready: {reason}")
    _check_names(checkpoints)
    given = in_named_series(job.gate.reference)
    if is_served(given):
        reference = find_server(given, job.patience, is_candidate=False)
    else:
        reference = find_checkpoint(given, cache, outlines)
    return Fleet([reference, *with_cache_types(checkpoints, job)], [])


def _check_names(candidates: list[Checkpoint]) -> None:
    first_of: dict[str, Checkpoint] = {}
    for one in candidates:
        first = first_of.setdefault(one.name, one)
        if first.fingerprint != one.fingerprint:
            raise InputError(
                f"The candidates {first.weights} and {one.weights} are both called {one.name!r}, "
                "so a verdict could mean either. Give each its own name."
            )


def _newest_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Puts the newest of every series before the second newest of any."""
    seen: Counter[str] = Counter()
    newer_in_series = {}
    for checkpoint in sorted(checkpoints, key=lambda one: one.given.step or 0, reverse=True):
        series = checkpoint.given.series
        if series:
            newer_in_series[id(checkpoint)] = seen[series]
            seen[series] += 1
    return sorted(checkpoints, key=lambda one: newer_in_series.get(id(one), 0))
