"""Makes a candidate of each GGUF file with each of a gate's cache types."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ray_eval.core.errors import InputError, suggest
from ray_eval.engines.llama_cpp import DECLARATION
from ray_eval.engines.llama_cpp.options import CACHE_TYPES
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.spec.job import Job

_OPTIONS = ("cache_type_k", "cache_type_v")


def check_cache_types(cache_types: Sequence[str]) -> None:
    for name in cache_types:
        if name not in CACHE_TYPES:
            cure = "Put spaces between them." if "," in name else suggest(name, CACHE_TYPES)
            raise InputError(f"There is no cache type {name!r}. {cure}")


def with_cache_types(candidates: list[Checkpoint], job: Job) -> list[Checkpoint]:
    """A candidate that cannot take a cache type, or has its own, stays as it is."""
    cache_types = job.gate.cache_types if job.gate else ()
    if not cache_types:
        return candidates
    if not any(_takes_cache_type(one, job) for one in candidates):
        raise InputError(
            "Cache types are tried on GGUF files that run on llama-cpp and set no cache type of "
            "their own, and no candidate is one. Remove --cache-type, or the gate's 'cache_types'."
        )
    expanded = []
    for candidate in candidates:
        if _takes_cache_type(candidate, job):
            expanded += [_with_cache_type(candidate, name) for name in cache_types]
        else:
            expanded.append(candidate)
    return expanded


def without_cache_type(name: str) -> str:
    """Returns the name of the file from which a candidate was made."""
    return re.sub(r" \+ \w+ cache$", "", name)


def _takes_cache_type(candidate: Checkpoint, job: Job) -> bool:
    given = candidate.given
    is_allowed = (given.engine or job.engine) in ("auto", DECLARATION.name)
    return candidate.is_gguf and is_allowed and not given.engine_options.keys() & _OPTIONS


def _with_cache_type(candidate: Checkpoint, cache_type: str) -> Checkpoint:
    """Each type has a name and a series of its own, so that none regresses against another."""
    given = candidate.given
    suffix = f" + {cache_type} cache"
    changes = {
        "name": candidate.name + suffix,
        "series": given.series and given.series + suffix,
        "engine": DECLARATION.name,
        "engine_options": given.engine_options | dict.fromkeys(_OPTIONS, cache_type),
    }
    return replace(candidate, name=candidate.name + suffix, given=given.model_copy(update=changes))
