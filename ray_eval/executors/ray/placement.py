"""Starts and stops the workers' actors, each on one node or in a placement group over several."""

from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ray_eval.executors.ray.actor import start_actor
from ray_eval.executors.ray.resources import Needs
from ray_eval.models.cache import CheckpointCache
from ray_eval.store.store import Store


class Placement:
    def __init__(self, store: Store, cache: CheckpointCache) -> None:
        self._store, self._cache = store, cache
        self._groups: dict[Any, Any] = {}

    def start(self, needs: Needs, preferred_node: str | None) -> Any:
        if needs.spans_nodes:
            return self._start_in_group(needs)
        options: dict[str, Any] = dict(needs.options)
        if preferred_node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(preferred_node, True)
        return start_actor(self._store, self._cache, **options)

    def nodes_of_ranks(self, actor: Any) -> set[str]:
        """Empty unless it has a group."""
        group = self._groups.get(actor)
        nodes = placement_group_table(group)["bundles_to_node_id"].values() if group else ()
        return set(filter(None, nodes))

    def stop(self, actor: Any) -> None:
        ray.kill(actor)
        if group := self._groups.pop(actor, None):
            remove_placement_group(group)

    def _start_in_group(self, needs: Needs) -> Any:
        """The actor takes no GPU. vLLM finds the group, and starts a rank in each bundle."""
        first, *others = ({"GPU": 1.0} for _ in range(int(needs.gpus)))
        group = placement_group([first | {"CPU": needs.cpus}, *others], "PACK")
        beside_first_rank = PlacementGroupSchedulingStrategy(group, 0)
        actor = start_actor(
            self._store, self._cache, num_cpus=needs.cpus, scheduling_strategy=beside_first_rank
        )
        self._groups[actor] = group
        return actor
