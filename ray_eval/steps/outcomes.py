"""How a job's evaluations fared."""

from dataclasses import dataclass, field

from ray_eval.steps.assignment import Task
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import Pair


@dataclass(frozen=True)
class Outcomes:
    """Evaluations go by their ids. One that is not named here was stored already."""

    scored: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    """Why each that has no result has none."""
    messages: list[str] = field(default_factory=list)
    """A line for each thing that failed."""
    compared: list[Pair] = field(default_factory=list)

    def __or__(self, other: "Outcomes") -> "Outcomes":
        failures = self.failures | other.failures
        scored = (self.scored | other.scored) - failures.keys()
        return Outcomes(scored, failures, self.messages + other.messages)

    def finished(self, evaluations: list[Evaluation]) -> list[Evaluation]:
        return [e for e in evaluations if e.id not in self.failures]


def outcomes_of(
    evaluations: list[Evaluation], tasks: list[Task], unprepared: dict[str, str]
) -> Outcomes:
    failures = unprepared | {task.evaluation.id: task.error for task in tasks if task.error}
    messages = [f"{e} failed: {failures[e.id]}" for e in evaluations if e.id in failures]
    return Outcomes({task.evaluation.id for task in tasks if not task.error}, failures, messages)
