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
    """Describes one model as it is loaded, however many corpora it scores."""

    name: str
    spec: EngineSpec
    weights: Source
    versions: Versions
    flops_per_token: int
    kind: str | None
    """Workloads of one kind can use each other's running engines."""
    load_engine: Callable[[EngineSpec], Engine]

    def halved(self, halvings: int) -> Self:
        """Returns it with smaller batches, and with no kind: a running engine keeps its batches."""
        return replace(self, spec=replace(self.spec, halvings=halvings), kind=None)

    def has_changed(self) -> bool:
        folders = folders_of(self.weights)
        return any(source.folder.is_local and source.has_changed() for source in folders)


def workloads_of(
    evaluations: Sequence[Evaluation], device: str, threads: int
) -> Iterator[tuple[Workload, list[int]]]:
    """Yields each workload with the indices of its evaluations."""
    groups: dict[str, list[int]] = {}
    for index, evaluation in enumerate(evaluations):
        groups.setdefault(_loading_key(evaluation), []).append(index)
    for indices in groups.values():
        yield _workload([evaluations[index] for index in indices], device, threads), indices


def _loading_key(evaluation: Evaluation) -> str:
    checkpoint = evaluation.checkpoint
    return digest(
        [
            checkpoint.fingerprint,
            checkpoint.given.trust_remote_code,
            evaluation.engine,
            evaluation.dtype,
            evaluation.options,
            # An engine may fix LongRoPE's scaling by its longest window, or by what it feeds of it.
            evaluation.crosses_long_rope,
            evaluation.feeds_past_long_rope,
        ]
    )


def _workload(evaluations: list[Evaluation], device: str, threads: int) -> Workload:
    first = evaluations[0]
    spec = replace(
        first.spec(device, threads),
        longest_window=max(evaluation.windowing.size for evaluation in evaluations),
        shares_prefixes=any(evaluation.is_task for evaluation in evaluations),
    )
    return Workload(
        name=first.checkpoint.name,
        spec=spec,
        weights=first.weights,
        versions=first.versions,
        flops_per_token=first.checkpoint.flops_per_token(spec.longest_window),
        kind=_kind(first, spec),
        load_engine=load_engine,
    )


def _kind(evaluation: Evaluation, spec: EngineSpec) -> str | None:
    if spec.trust_remote_code:  # what its code did to the process cannot be undone
        return None
    if spec.own:
        factory = spec.own.factory  # a process keeps the modules that it has imported
        return digest([factory.import_path, None if factory.pickled else factory.name])
    if declaration(spec).swaps_architectures:
        return spec.engine
    shape = evaluation.checkpoint.architecture, spec.longest_window, spec.shares_prefixes
    return digest([spec.engine, spec.dtype, evaluation.options, shape])
