"""The processes of a distributed training run, which share an evaluation's batches."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ray_eval.core.errors import EvaluationError, summarize

T = TypeVar("T")


def is_first_process() -> bool:
    """It can be asked before the process group is there."""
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
        """Each item is one rank's work, and all get all the results."""
        if self.size == 1:
            return list(map(function, items))
        own = [function(item) for item in items[self.rank :: self.size]]
        if len(own) * self.size < len(items):
            function(items[-1])  # for nothing, but sharded weights wait for every rank
        every = self.gather([rows.cpu().numpy() for rows in own])
        return [torch.from_numpy(every[n % self.size][n // self.size]) for n in range(len(items))]

    def from_first(self, compute: Callable[[], T]) -> T:
        """What the first rank computes. If that fails, all do."""
        told: list[Any] = [None, None]
        try:
            if self.rank == 0:
                told[0] = compute()
        except Exception as error:
            told[1] = summarize(error)
            raise
        finally:
            if self.size > 1:
                dist.broadcast_object_list(told, group=self._group, group_src=0)
        if told[1]:
            raise EvaluationError(f"The first rank failed: {told[1]}")
        found: T = told[0]
        return found
