"""The interface of a loaded engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ray_eval.engines.factories import OwnModel
from ray_eval.engines.served import Server

if TYPE_CHECKING:
    from torch import Tensor

    from ray_eval.engines.head import Head, Reducer

T = TypeVar("T")


class Window(NamedTuple):
    ids: NDArray[np.int64]
    targets: NDArray[np.bool_]
    """Marks the tokens to score. The first is never one."""


Scores = Mapping[str, NDArray[Any]]
"""Holds named arrays with an entry for each target of a window. Every engine gives `logprob`."""


@dataclass(frozen=True)
class EngineSpec:
    """Holds all that it takes to load an engine."""

    engine: str
    model: str
    """It is a folder, a GGUF file, or a name on the hub."""
    dtype: str
    device: str
    longest_window: int
    vocabulary: int | None = None
    revision: str | None = None
    threads: int = 1
    trust_remote_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    halvings: int = 0
    """Counts how often the batch has been halved after running out of memory."""
    own: OwnModel | None = None
    """Is set if a factory makes the model. The factory is given `model`, unless that is empty."""
    server: Server | None = None
    unused_weights: tuple[str, ...] = ()
    """Weights that match these patterns may go unused."""
    shares_prefixes: bool = False
    """Is true if it will get windows with a common prefix, such as a question's choices."""
    spans_nodes: bool = False
    """Is true if its ranks go in the placement group of the actor that loads it."""

    def batch_tokens(self, default: int) -> int:
        tokens = int(self.options.get("max_num_batched_tokens", default))
        return max(tokens >> self.halvings, 1)


class Ability(Enum):
    """Names what an engine may give besides log-probs."""

    LOGITS = "all the model's logits"
    STATES = "the model's hidden states"


class NoHead(Exception):
    """Loading showed that the model's output head cannot be applied apart from its body."""


class Engine(Protocol):
    """An engine needs only the methods of the abilities that it declares."""

    method: str
    """Says how it computes the log-probs, for the record."""
    hardware: str
    can_swap: bool

    def score(self, windows: Sequence[Window]) -> list[Scores]: ...

    def reduce_logits(self, windows: Sequence[Window], reducer: "Reducer") -> "Tensor":
        """Returns the reducer's row for each target. It needs LOGITS, and may raise NoHead."""

    def swap(self, spec: EngineSpec) -> None:
        """Loads other weights, and then scores as a fresh engine would. It needs `can_swap`."""

    def close(self) -> None:
        """Frees its memory, since the process may go on."""


@runtime_checkable
class TiledHead(Protocol):
    """An engine with STATES is either this or `OwnKernels`."""

    def with_states(
        self, windows: Sequence[Window], work: Callable[["Head", "Tensor"], T]
    ) -> list[T]:
        """Calls `work` on each rank, with its head and the hidden state before each target.

        It may raise NoHead. With several ranks, `work` and reducers are pickled.
        """


class Block(NamedTuple):
    """Holds a row for each of some targets, until the next block is asked for."""

    targets: "Tensor"
    logits: "Tensor"
    states: "Tensor | None"


@runtime_checkable
class OwnKernels(Protocol):
    """An engine that applies the head in its own way. A candidate is judged on those logits."""

    def blocks(self, windows: Sequence[Window], with_states: bool = False) -> Iterator[Block]:
        """Yields the targets in order. Asking for their states may raise NoHead."""

    def head(self) -> "Head":
        """Returns a copy that gives its logits from its states. It may raise NoHead."""


def score_sharing(engine: Engine, windows: Sequence[Window]) -> list[Scores]:
    """Scores the windows. An engine with a `score_sharing` method computes each prefix once."""
    score = getattr(engine, "score_sharing", engine.score)
    return list(score(windows))


def parameter_count(engine: Engine) -> int | None:
    """Returns the size of its model. An engine that knows it has the attribute `parameters`."""
    return getattr(engine, "parameters", None)


def by_window(windows: Sequence[Window], **arrays: NDArray[Any]) -> list[Scores]:
    """Splits arrays that have an entry for every target into the scores of each window."""
    ends = np.cumsum([np.count_nonzero(window.targets) for window in windows])
    parts = {name: np.split(array, ends[:-1]) for name, array in arrays.items()}
    return [{name: parts[name][index] for name in parts} for index in range(len(windows))]
