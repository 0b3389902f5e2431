"""Tells whether a server still has the model that it had, by its answers to a fixed request."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ray_eval.engines.served import Probe, ServerError, Snapshot
from ray_eval.engines.server.api import Api, reads_answer

MOST_NOISE = 0.3
"""No rounding moves log-probs by so many nats."""

_MOST_RECURRING = 0.1  # Between two answers that each come again exactly, as replicas' do.
_LEAST_CHANGE = 1e-3
_FIRST_REPEATS = 8
_REPEATS = 3


def take_snapshot(api: Api, under_load: Iterable[Probe]) -> Snapshot:
    """`under_load` are answers to requests that were sent together, which may round otherwise."""
    probes = [probe(api) for _ in range(_FIRST_REPEATS)]
    recurring = [one for one in probes if sum(distance(one, p) < _LEAST_CHANGE for p in probes) > 1]
    if _spread(probes) > MOST_NOISE or _spread(recurring) > _MOST_RECURRING:
        raise ServerError(
            "the server gives different answers to one request, as if several models were behind "
            "its URL. Give the URL of one of them, or wait until its upgrade has ended."
        )
    alike = [one for one in under_load if distance(one, probes[0]) <= MOST_NOISE]
    return Snapshot(version_of(api), probes + alike, _spread(probes))


def has_changed(api: Api, then: Snapshot) -> bool:
    probes = [probe(api) for _ in range(_REPEATS)]
    return not are_alike(then, Snapshot(version_of(api), probes, _spread(probes)))


def are_alike(then: Snapshot, now: Snapshot) -> bool:
    """One answer must be as near as repeats are, and all as near as they were under load."""
    gaps = [min(distance(new, old) for old in then.probes) for new in now.probes]
    is_one_near = min(gaps) <= max(_LEAST_CHANGE, 2 * then.noise, 2 * now.noise)
    are_all_near = max(gaps) <= max(_LEAST_CHANGE, min(3 * _spread(then.probes), MOST_NOISE))
    return then.version == now.version and is_one_near and are_all_near


def probe(api: Api) -> Probe:
    """It is one request, so that one replica answers it."""
    ids = api.server.probe_ids
    if api.server.scores_prompts:
        return {str(place): entry.logprob for place, entry in enumerate(api.score(ids))}
    return {api.connection.quoted(token): value for token, value in api.tops_after(ids).items()}


def _spread(probes: Iterable[Probe]) -> float:
    return max(itertools.starmap(distance, itertools.combinations(probes, 2)), default=0)


def distance(a: Mapping[Any, float], b: Mapping[Any, float]) -> float:
    """Returns the root mean square difference. Near ties may change which tokens are listed."""
    gaps = [a[key] - b[key] for key in a.keys() & b.keys()]
    return math.hypot(*gaps) / math.sqrt(len(gaps)) if gaps else math.inf


@reads_answer
def version_of(api: Api) -> str:
    """Returns what the server says of its software and of its model."""
    answer = api.complete(api.server.probe_ids[:1])
    software = answer.get("system_fingerprint") or "a server of unknown version"
    if api.server.is_llama_cpp:
        software = f"llama.cpp {software}"
    model = f", serving {answer['model']}" if answer.get("model") else ""
    return api.connection.quoted(f"{software}{model}")
