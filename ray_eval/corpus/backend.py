"""What a `Tokenizer` needs from the library that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from ray_eval.corpus import long_texts
from ray_eval.corpus.encoded import Narrow
from ray_eval.corpus.fidelity import Fidelity
from ray_eval.corpus.long_texts import Pass
from ray_eval.spec.windows import Ints

PROBE_TEXT = "a cat sat"
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Backend(ABC):
    tokens: dict[int, str]
    """Each token as the vocabulary writes it."""
    added: dict[int, str]
    """The tokens that are found in a text before the rest is divided."""
    special_ids: set[int]
    """The added tokens that are found only where special tokens are parsed."""
    unknown_id: int | None
    raw_bytes: dict[int, bytes]
    """The bytes of the tokens that stand for bytes, and not for characters."""
    is_greedy: bool
    """Whether ties go to the left, so that even a run of one letter can be divided."""

    @abstractmethod
    def tokenize(self, texts: list[str], parse_special_tokens: bool) -> tuple[Ints, Pass]:
        """Returns how many tokens each text has, and all of them with offsets in their texts."""

    @abstractmethod
    def ids_of(self, texts: list[str]) -> Iterator[Narrow]:
        """Yields each text's ids, with special tokens parsed."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def audit(self, texts: list[str], ids: Ints, offsets: Ints) -> Fidelity:
        """Counts what was lost or changed. `offsets` count the texts' characters end to end."""

    @abstractmethod
    def bytes_of(self, token_id: int) -> bytes:
        """Returns the text that a token stands for."""

    @abstractmethod
    def probe_ids(self) -> list[int]:
        """Returns the ids of `PROBE_TEXT`."""

    def kept_ready(self) -> AbstractContextManager[object]:
        """Within this block, calls share whatever is slow to start."""
        return nullcontext()

    @property
    def chunk_chars(self) -> int:
        return long_texts.CHUNK_CHARS

    @cached_property
    def raw_sizes(self) -> Ints:
        """By id, the size of a token that is raw bytes, and zero for any other."""
        sizes = np.zeros(max(self.tokens) + 1, np.int64)
        sizes[list(self.raw_bytes)] = [len(raw) for raw in self.raw_bytes.values()]
        return sizes

    @cached_property
    def continuing(self) -> Ints:
        """By id, how many of such a token's first bytes continue a character."""
        rests = np.zeros_like(self.raw_sizes)
        rests[list(self.raw_bytes)] = [
            len(raw.lstrip(CONTINUATION_BYTES)) for raw in self.raw_bytes.values()
        ]
        return self.raw_sizes - rests
