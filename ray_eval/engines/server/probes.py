"""Tells whether a server still has the model that it had, by its answers to a fixed request."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ray_eval.engines.served import Probe, ServerError, Snapshot
from ray_eval.engines.server.api import Api, reads_answer

MOST_NOISE = 0.3
"""No rounding moves log-probs by so many nats."""

_LEAST_CHANGE = 1e-3
_REPEATS = 3


def take_snapshot(api: Api, under_load: Iterable[Probe] = ()) -> Snapshot:
    """`under_load` are answers to requests that were sent together, which may round otherwise."""
    probes = [probe(api) for _ in range(_REPEATS)]
    noise = max(itertools.starmap(distance, itertools.combinations(probes, 2)))
    if noise > MOST_NOISE:
        raise ServerError(
            "the server gives very different answers to one request, as if several models were "
            "behind its URL. Give the URL of one of them."
        )
    alike = [one for one in under_load if distance(one, probes[0]) <= MOST_NOISE]
    return Snapshot(version_of(api), probes + alike, noise)


def has_changed(api: Api, then: Snapshot) -> bool:
    """Asks once if the answer is the same, and otherwise finds out how noisy the server is now."""
    now = Snapshot(version_of(api), [probe(api)], 0)
    return not are_alike(then, now) and not are_alike(then, take_snapshot(api))


def are_alike(a: Snapshot, b: Snapshot) -> bool:
    nearest = min(itertools.starmap(distance, itertools.product(a.probes, b.probes)))
    return a.version == b.version and nearest <= max(_LEAST_CHANGE, 2 * a.noise, 2 * b.noise)


def probe(api: Api) -> Probe:
    ids = api.server.probe_ids
    if api.server.scores_prompts:
        return {str(place): entry.logprob for place, entry in enumerate(api.score(ids))}
    return {
        f"{length} {api.connection.quoted(token)}": logprob
        for length in (len(ids) // 3, len(ids))
        for token, logprob in api.tops_after(ids[:length]).items()
    }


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
