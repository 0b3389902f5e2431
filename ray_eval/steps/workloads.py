"""Groups evaluations by the engine that has to be loaded for them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ray_eval.core.fingerprints import digest
from ray_eval.core.versions import Versions
from ray_eval.engines.base import Engine, EngineSpec
from ray_eval.engines.catalog import declaration, load_engine
from ray_eval.models.sources import Source, folders_of
from ray_eval.steps.evaluation import Evaluation


@dataclass(frozen=True)
class Workload:
    """One model as it is loaded, however many corpora it scores."""

    name: str
    spec: EngineSpec
    weights: Source
    versions: Versions
    flops_per_token: int
    kind: str | None
    """Workloads of one kind can use each other's running engines."""
    load_engine: Callable[[EngineSpec], Engine]

    def halved(self, halvings: int) -> Self:
        """A running engine may not be able to change its batches, so it has no kind."""
        return replace(self, spec=replace(self.spec, halvings=halvings), kind=None)

    def has_changed(self) -> bool:
        return any(one.folder.is_local and one.has_changed() for one in folders_of(self.weights))


def workloads_of(
    evaluations: Sequence[Evaluation], device: str, threads: int
) -> Iterator[tuple[Workload, list[int]]]:
    """Each with the places of its evaluations."""
    groups: dict[str, list[int]] = {}
    for place, e in enumerate(evaluations):
        # vLLM settles LongRoPE by the longest window, so a long one must not share with a short.
        settings = e.engine, e.dtype, e.options, e.checkpoint.given.trust_remote_code
        key = digest([e.checkpoint.fingerprint, settings, e.crosses_long_rope])
        groups.setdefault(key, []).append(place)

    for places in groups.values():
        first = evaluations[places[0]]
        longest = max(evaluations[place].windowing.size for place in places)
        spec = replace(first.spec(device, threads), longest_window=longest)
        spec = replace(spec, shares_prefixes=any(evaluations[place].is_task for place in places))
        name, flops = first.checkpoint.name, first.checkpoint.flops_per_token(longest)
        kind = _kind(first, spec)
        yield Workload(name, spec, first.weights, first.versions, flops, kind, load_engine), places


def _kind(evaluation: Evaluation, spec: EngineSpec) -> str | None:
    if spec.trust_remote_code:  # what its code did to the process cannot be undone
        return None
    if spec.own:
        factory = spec.own.factory  # a process keeps the modules that it has imported
        return digest([factory.import_path, None if factory.pickled else factory.name])
    if declaration(spec).swaps_architectures:
        return spec.engine
    shape = evaluation.checkpoint.architecture, spec.dtype, evaluation.options, spec.longest_window
    return digest([shape, spec.shares_prefixes])
