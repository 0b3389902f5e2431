"""The interface that every engine keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ray_eval.engines.factories import OwnModel

if TYPE_CHECKING:
    from torch import Tensor

    from ray_eval.engines.head import Head, Reducer

T = TypeVar("T")


class Window(NamedTuple):
    ids: NDArray[np.int64]
    targets: NDArray[np.bool_]
    """Which tokens to score. Never the first."""


Scores = Mapping[str, NDArray[Any]]
"""Named arrays with an entry for each target of a window. Every engine gives `logprob`."""


@dataclass(frozen=True)
class EngineSpec:
    """All that it takes to load an engine."""

    engine: str
    model: str
    """A folder, a GGUF file, or a name on the hub."""
    dtype: str
    device: str
    longest_window: int
    vocabulary: int | None = None
    revision: str | None = None
    threads: int = 1
    trust_remote_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    halvings: int = 0
    """How often the batch has been halved for want of memory."""
    own: OwnModel | None = None
    """Where a factory makes the model. It is given `model`, unless that is empty."""
    unused_weights: tuple[str, ...] = ()
    """Patterns of weights in its files that it may leave unused."""
    shares_prefixes: bool = False
    """Whether it will get windows that begin alike, as a question's choices do."""
    spans_nodes: bool = False
    """Whether its ranks go in the placement group of the actor that loads it."""

    def batch_tokens(self, default: int) -> int:
        return max(int(self.options.get("max_num_batched_tokens", default)) >> self.halvings, 1)


class Ability(Enum):
    """What an engine may do beyond log-probs. `catalog.py` declares it before anything loads."""

    LOGITS = "all the model's logits"
    STATES = "the model's hidden states"


class NoHead(Exception):
    """Loading showed that the model's output head cannot be applied apart from its body."""


class Engine(Protocol):
    method: str
    """How it comes by the log-probs, for the record."""
    hardware: str
    can_swap: bool

    def score(self, windows: Sequence[Window]) -> list[Scores]: ...

    def reduce_logits(self, windows: Sequence[Window], reducer: "Reducer") -> "Tensor":
        """The reducer's row for each target, in order. Needs LOGITS; may raise NoHead."""

    def with_states(
        self, windows: Sequence[Window], work: Callable[["Head", "Tensor"], T]
    ) -> list[T]:
        """What `work` makes, on each rank, of its head and the hidden state before each target.

        Needs STATES; may raise NoHead. `work` and reducers are pickled where there are ranks.
        """

    def swap(self, spec: EngineSpec) -> None:
        """Takes other weights, and then scores as a fresh engine would."""

    def close(self) -> None:
        """Gives back its memory, for a process that goes on."""


def score_sharing(engine: Engine, windows: Sequence[Window]) -> list[Scores]:
    """As `score`. An engine that can do so computes once what the windows begin with alike."""
    return list(getattr(engine, "score_sharing", engine.score)(windows))


def by_window(windows: Sequence[Window], **arrays: NDArray[Any]) -> list[Scores]:
    ends = np.cumsum([np.count_nonzero(window.targets) for window in windows])
    parts = zip(*(np.split(array, ends[:-1]) for array in arrays.values()), strict=True)
    return [dict(zip(arrays, of_window, strict=True)) for of_window in parts]
