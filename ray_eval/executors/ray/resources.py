"""What the cluster has, what a worker takes, and waiting for what is not there."""

import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.progress import Progress
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import declaration
from ray_eval.engines.hardware import count_gpus
from ray_eval.executors.ray.session import TASK_SLOT
from ray_eval.executors.sizing import TOO_SMALL, worker_threads
from ray_eval.spec import engine_options
from ray_eval.spec.job import Job

_count_gpus: Any = ray.remote(max_retries=0, max_calls=1)(count_gpus)


class Needs(NamedTuple):
    cpus: float = 0
    gpus: float = 0
    spans_nodes: bool = False
    """Whether its GPUs may lie on several nodes."""

    def __str__(self) -> str:
        count = math.ceil(self.gpus or self.cpus)
        unit = "GPU" if self.gpus else "CPU"
        return f"{count} {unit}s" if count > 1 else f"{count} {unit}"

    @property
    def options(self) -> dict[str, float]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def times_in(self, node: "Needs") -> int:
        # The margin is for shares such as a third.
        both = (node.cpus, self.cpus), (node.gpus, self.gpus)
        return min(int(have / need + 1e-6) for have, need in both if need)


def total(all_needs: Iterable[Needs]) -> Needs:
    listed = list(all_needs)
    return Needs(sum(one.cpus for one in listed), sum(one.gpus for one in listed))


def on_node(node: str) -> dict[str, Any]:
    """Returns the options of a light task that runs on this node, and fails if it is gone."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


class Resources:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._wanted_since: dict[Needs, float] = {}
        self.refresh()
        self.is_one_machine = job.address is None and len(self.nodes) == 1
        self.is_private = self.is_one_machine and TASK_SLOT in ray.nodes()[0]["Resources"]
        self.device = job.device if job.device != "auto" else self._usable_device()

        cpus = [int(node.cpus) for node in self.nodes.values() if node.cpus >= 1] or [1]
        self.threads = worker_threads(job, self.device, cpus)

    def refresh(self) -> None:
        self.nodes = {
            node["NodeID"]: Needs(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
            for node in ray.nodes()
            if node["Alive"]
        }

    def _usable_device(self) -> str:
        """Ray also counts GPUs that no engine can use, such as Apple's."""
        with_gpus = [name for name, node in self.nodes.items() if node.gpus]
        if not with_gpus:
            return "cpu"
        if self.is_private:  # it was told how many there are
            return "gpu"
        call = _count_gpus.options(**on_node(with_gpus[0])).remote()
        with contextlib.suppress(EvaluationError):  # a node that has just left says nothing
            if not self.get(call, Needs(gpus=0.01)):
                self._progress.note("Using the CPUs, since torch cannot use the GPUs that Ray has.")
                return "cpu"
        return "gpu"

    def needs_of(self, spec: EngineSpec) -> Needs:
        """An engine spans nodes if the job asks for that, or if no one node will do."""
        needs = self.worker_needs(engine_options.width(spec.options))
        if self.is_one_machine or not declaration(spec).has_ranks or needs.gpus < 2:
            return needs
        spread = needs._replace(spans_nodes=True)
        is_asked = declaration(spec).asks_to_span_nodes(spec.options)
        return spread if is_asked or (self.room_for(spread) and not self.room_for(needs)) else needs

    def worker_needs(self, width: int) -> Needs:
        cpus: float = self.threads * width if self.device == "cpu" else self.threads
        if self.is_one_machine:
            # One machine will not grow, so the workers that were asked for share its cores.
            (machine,) = self.nodes.values()
            share = machine.cpus / (self._job.workers or 1)
            # Ray takes a fraction only below 1.
            cpus = min(cpus, int(share) if share >= 1 else int(share * 1000) / 1000)
        return Needs(cpus, width if self.device == "gpu" else 0)

    def room_for(self, needs: Needs) -> int:
        """Returns how many of these the cluster could hold if nothing else ran."""
        if needs.spans_nodes:
            return needs.times_in(total(self.nodes.values()))
        return sum(needs.times_in(node) for node in self.nodes.values())

    def check_room(self, needs: Needs) -> None:
        """Raises once no node has been large enough for longer than the job's patience."""
        if self.room_for(needs):
            self._wanted_since.pop(needs, None)
            return
        largest = max(node.gpus if needs.gpus else node.cpus for node in self.nodes.values())
        shortage = f"a node with {needs}, and the largest has {largest:g}"
        if needs.spans_nodes:
            shortage = f"{needs}, and the cluster has {total(self.nodes.values()).gpus:g}"
        if self.is_one_machine:
            raise InputError(f"The job needs {shortage}. {TOO_SMALL}")
        if needs not in self._wanted_since:
            self._wanted_since[needs] = time.monotonic()
            self._progress.note(f"Waiting up to {self._job.patience:g} s for {shortage}.")
        if time.monotonic() - self._wanted_since[needs] > self._job.patience:
            raise EvaluationError(f"Waited {self._job.patience:g} s for {shortage}. {TOO_SMALL}")

    def get(self, call: Any, needs: Needs) -> Any:
        """Waits for a task's result. Whatever goes wrong comes as one of this package's errors."""
        while not ray.wait([call], timeout=1)[0]:
            self.refresh()
            self.check_room(needs)
            self._progress.tick()
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | EvaluationError):
                raise error.cause from None
            raise EvaluationError(f"A task failed: {summarize(error.cause)}") from None
        except ray.exceptions.RayError as error:
            raise EvaluationError(f"Ray lost a task: {summarize(error)}") from None
