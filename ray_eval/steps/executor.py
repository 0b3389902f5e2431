"""What the steps need of whoever runs them. `executors/` has the two that do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ray_eval.steps.assignment import Task
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.workloads import Workload

T = TypeVar("T")
U = TypeVar("U")


class Executor(Protocol):
    """Whatever goes wrong in a call comes as an InputError or an EvaluationError."""

    device: str
    threads: int
    """Of each worker."""
    is_one_machine: bool
    """Whether all runs on the machine of the driver, which will not grow."""

    def check_room(self, width: int) -> None:
        """Refuses at once a worker of so many devices, if there can never be room for it."""

    def check_files(self, evaluations: Sequence[Evaluation]) -> None:
        """Refuses local paths that some node does not see."""

    def ask(self, question: Callable[[], T], *, alone: bool = False) -> T:
        """Runs it where an engine's libraries are. `alone` is for one that changes its process."""

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        """Returns the results in order. The work may begin before they are asked for."""

    def expect(self, workload: Workload) -> None:
        """Says what is scored first, so that it may load while the text is prepared."""

    def score(self, tasks: list[Task], *, more_follow: bool = False) -> None:
        """Scores, commits and reduces, until each task has its result or an error.

        If `more_follow`, a worker is kept for the next call.
        """

    def release_workers(self) -> None:
        """Lets go of a worker that was kept."""
