"""Divides an evaluation's batches among the processes of a distributed training run."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ray_eval.core.errors import EvaluationError, summarize

T = TypeVar("T")


def is_first_process() -> bool:
    """Tells whether this is rank 0, even before the process group exists."""
    if _is_distributed():
        return dist.get_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """Every rank must make the same calls. A `group` of False is this process alone."""

    def __init__(self, group: Any = None) -> None:
        is_alone = group is False or not _is_distributed()
        self._group = group
        self.rank = 0 if is_alone else dist.get_rank(group)
        self.size = 1 if is_alone else dist.get_world_size(group)
        self.writes = is_alone or dist.get_rank() == 0

    def gather(self, own: T) -> list[T]:
        every = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(every, own, self._group)
        return every

    def map(self, function: Callable[[T], Tensor], items: Sequence[T]) -> list[Tensor]:
        """Gives each item to one rank, and returns all the results on every rank."""
        if self.size == 1:
            return [function(item) for item in items]
        own = [function(item) for item in items[self.rank :: self.size]]
        if len(own) * self.size < len(items):
            function(items[-1])  # the result is not needed, but sharded weights wait for every rank
        of_ranks = self.gather([rows.cpu().numpy() for rows in own])
        results = []
        for index in range(len(items)):
            turn, rank = divmod(index, self.size)
            results.append(torch.from_numpy(of_ranks[rank][turn]))
        return results

    def from_first(self, compute: Callable[[], T]) -> T:
        """Returns what the first rank computes. If that fails, every rank raises."""
        if self.rank != 0:
            result, failure = self._broadcast(None, None)
            if failure:
                raise EvaluationError(f"The first rank failed: {failure}")
            return cast(T, result)
        try:
            result = compute()
        except BaseException as error:
            self._broadcast(None, summarize(error))
            raise
        self._broadcast(result, None)
        return result

    def _broadcast(self, result: Any, failure: str | None) -> list[Any]:
        message = [result, failure]
        if self.size > 1:
            dist.broadcast_object_list(message, group=self._group, group_src=0)
        return message
