"""What a failure costs, and when to give up. Both executors go by this."""

from typing import Literal, NamedTuple

from ray_eval.core.errors import BadScores, is_out_of_memory, summarize
from ray_eval.core.progress import Progress
from ray_eval.corpus.shards import Shard
from ray_eval.steps.assignment import Task
from ray_eval.steps.workloads import Workload
from ray_eval.store.files import StoreError

MAX_TRIES = 3
MAX_LOAD_TRIES = 2
MAX_HALVINGS = 6

FILES_CHANGED = "its files changed while the job ran. Run the job again."
HALVED = "out of memory, so its batches are halved"


class Failure(NamedTuple):
    """An error as a plain value, which holds no tensor, and unpickles without torch."""

    kind: Literal["crash", "hang", "memory", "scores", "job"]
    """`job` is one that no other worker would escape."""
    message: str


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, StoreError):
        return Failure("job", str(error))
    if isinstance(error, BadScores):
        return Failure("scores", str(error))
    return Failure("memory" if is_out_of_memory(error) else "crash", summarize(error))


def not_loaded(workload: Workload, message: str) -> str:
    return f"the model did not load on {workload.spec.engine}: {message}"


def tried_again(workload: Workload, remark: str) -> str:
    return f"{workload.name}: {remark.rstrip('.')}. Its shard is tried again."


def use_try(task: Task, shard: Shard, failure: Failure) -> str | None:
    """Counts a failed try. Returns why the task fails, if it was the shard's last."""
    task.tries[shard] += 1
    if task.tries[shard] < MAX_TRIES:
        return None
    suspect = task.assignment.shards.suspect(shard) or "one shard"
    return f"{MAX_TRIES} workers failed on {suspect}: {failure.message}"


def fail(task: Task, error: str, progress: Progress) -> None:
    if not task.is_over:
        progress.advance_total(-task.tokens_left)
        progress.note(f"{task.evaluation} has failed.")
        task.is_over = True
        task.error = error
        task.left = set()


def after_reducing(task: Task, lost: list[Shard] | Failure, progress: Progress) -> None:
    """Ends the task, unless some of its shards were damaged and have to be scored again."""
    task.reductions += 1
    if isinstance(lost, Failure):
        fail(task, f"its shards are scored, but adding them failed: {lost.message}", progress)
    elif not lost:
        task.is_over = True
    elif task.reductions >= MAX_TRIES:
        fail(task, "its shards keep being lost or damaged. Check the store.", progress)
    else:
        progress.note(f"{task.evaluation}: scoring {len(lost)} damaged shard(s) again.")
        progress.advance_total(sum(shard.targets for shard in lost))
        task.left = set(lost)
