"""The interface of a measure: what it needs of an engine, its sums, and its tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self, TypeVar

import polars as pl
import pyarrow as pa

from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.lm_eval.harness import Grader
from ray_eval.corpus.selection import Batch
from ray_eval.corpus.shards import Plan, Shard
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.base import Ability, Engine, Scores
from ray_eval.measures.samples import Drawn
from ray_eval.measures.sums import ScoredShard, Sums
from ray_eval.spec.job import Job
from ray_eval.spec.windows import Windowing
from ray_eval.store.columns import Columns, Row
from ray_eval.store.records import Result
from ray_eval.store.shard_reader import Filled
from ray_eval.store.store import Store

T = TypeVar("T")
U = TypeVar("U")

Ask = Callable[[Engine, slice], list[Scores]]
"""Has an engine score some of a shard's windows. Each window's scores include `logprob`."""


class Map(Protocol):
    def __call__(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        """Returns the results in order. The function may run in another process."""


@dataclass(frozen=True)
class Committed:
    """All of an evaluation's shards."""

    store: Store
    corpus: TokenizedCorpus
    is_too_lossy: bool
    """Whether measures by the byte, character and word are withheld."""
    read: Callable[[], Iterator[list[pa.Table]]]
    """Gives them in order, a group at a time."""
    drawn: Drawn | None = None
    """Unless they hold every document."""
    grader: Grader | None = None


@dataclass(frozen=True)
class Text:
    """What an evaluation read, for a measure that needs no model."""

    store: Store
    files: CorpusFiles
    corpus: TokenizedCorpus
    windowing: Windowing
    batches: Callable[[], list[Batch]]
    plan: Callable[[int], Plan]
    """Given the tokens of a shard."""
    map: Map


@dataclass(frozen=True)
class Reduced:
    columns: Row = field(default_factory=dict)
    """Of `results`."""
    tables: Mapping[str, Iterable[pl.DataFrame]] = field(default_factory=dict)


class Measure:
    """A subclass overrides the parts that it has. Its instances are sent to workers."""

    title: ClassVar[str]
    """What a message calls it."""
    needs: ClassVar[Ability | None] = None
    needs_model: ClassVar[bool] = True
    is_by_document: ClassVar[bool] = False
    """Whether it leaves nothing in a shard's tallies, so that a document's rows can be reused."""
    tables: ClassVar[Mapping[str, Columns]] = {}
    """The tables that it adds to a result, by name. Each also gets the column `evaluation_id`."""

    @classmethod
    def covering(cls, job: Job, result: Result | None) -> Self | None:
        """Returns all of it that the job asks for, or that the stored result has and must keep."""
        return None

    @classmethod
    def is_asked_by(cls, job: Job) -> bool:
        return cls.covering(job, None) is not None

    @property
    def label(self) -> str:
        """Unless empty, it is part of the name of the shards' folder."""
        return "-".join(self.tables)

    @property
    def settings(self) -> Sequence[object]:
        """Shards that were made with other settings are never mixed with these."""
        return ()

    @property
    def listing(self) -> str:
        """Unless empty, it names values beyond the loss's that must be kept to reuse documents."""
        return self.label

    # In a worker, for each shard.

    def asker(self, shard: Shard, read: Filled) -> Ask | None:
        """Returns a pass of its own over the windows, if log-probs are not enough."""
        return None

    def sum(self, scored: ScoredShard) -> Sums:
        return Sums()

    # Once, for its part of the result.

    def reduce(self, shards: Committed) -> Reduced:
        return Reduced()

    def is_in(self, result: Result, store: Store) -> bool:
        return all(store.has_table(name, result.evaluation_id) for name in self.tables)

    # Once, for tables that can be added beside a result that is stored.

    def conclude(self, shards: Committed) -> None:
        """Writes them from the shards."""

    def conclude_from_text(self, text: Text, result: Result) -> None:
        """Writes them without a model."""

    def forget(self, store: Store) -> None:
        """Deletes what it keeps in the store to save time."""

    def is_concluded(self, store: Store, evaluation_id: str) -> bool:
        return True
