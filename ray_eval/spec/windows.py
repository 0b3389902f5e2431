"""The protocols: pure functions from sequence lengths to windows. See docs/protocols.md."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ray_eval.core.errors import InputError

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Join = Literal["none", "eos", "blank-line", "newline"]

TASK = "task"


@dataclass(frozen=True)
class Reading:
    """How records become tokens. Protocols that read alike share one tokenized corpus."""

    join: Join
    parses_special_tokens: bool

    @property
    def is_one_document(self) -> bool:
        return self.join in ("blank-line", "newline")


@dataclass(frozen=True)
class Shape:
    """The windows of a sequence of n tokens, with windows of `size` every `step` tokens."""

    count: Callable[[Ints, int, int], Ints]
    bounds: Callable[[Ints, Ints, int, int], tuple[Ints, Ints, Ints]]
    """The start, first target and end of window k."""


def _until_the_end(n: Ints, size: int, step: int) -> Ints:
    return np.where(n < 2, 0, 1 - (-np.maximum(n - size, 0) // step))


def _first_new(k: Ints, size: int, step: int) -> Ints:
    return np.where(k == 0, 1, size + (k - 1) * step)


def _right_aligned(n: Ints, k: Ints, size: int, step: int) -> tuple[Ints, Ints, Ints]:
    end = np.minimum(size + k * step, n)
    return np.maximum(end - size, 0), _first_new(k, size, step), end


def _left_aligned(n: Ints, k: Ints, size: int, step: int) -> tuple[Ints, Ints, Ints]:
    start = k * step
    return start, np.maximum(start + 1, _first_new(k, size, step)), np.minimum(start + size, n)


def _second_halves(n: Ints, k: Ints, size: int, step: int) -> tuple[Ints, Ints, Ints]:
    return k * step, k * step + size // 2 + 1, k * step + size


def _last_tokens(n: Ints, k: Ints, size: int, step: int) -> tuple[Ints, Ints, Ints]:
    start = np.maximum(n - size, 0)
    return start, start + 1, n


_ROLLING = Shape(_until_the_end, _right_aligned)
_STRIDED = Shape(_until_the_end, _left_aligned)
_FIRST_ONLY = Shape(lambda n, size, step: (n >= 2).astype(np.int64), _left_aligned)
_LAST_ONLY = replace(_FIRST_ONLY, bounds=_last_tokens)
_WHOLE_CHUNKS = Shape(lambda n, size, step: n // size, _left_aligned)
_HALF_CHUNKS = replace(_WHOLE_CHUNKS, bounds=_second_halves)


@dataclass(frozen=True)
class Rule:
    """One protocol."""

    name: str
    reading: Reading
    shape: Shape
    prefix: Literal["bos-else-eos", "eos", "added-bos", "none"]
    """What goes before a sequence. `added-bos` is BOS where the tokenizer adds it by itself."""
    overlap: int
    """Tokens that neighbouring windows share; with a stride, the fewest."""
    has_stride: bool = False
    restores_bos: bool = False
    """Whether a BOS that the tokenizer adds by itself replaces each window's first token."""
    unfed: int = 0
    """Tokens by which a window exceeds the context: a last token is predicted, never fed."""
    default_context: int = 2048

    @property
    def is_another_tools(self) -> bool:
        """Its figures must be that tool's, even where they flatter."""
        return self.reading not in (_OWN, _PACKED) and self.name != TASK

    def check_stride(self, stride: int | None, context: int | None) -> None:
        if stride and not self.has_stride:
            raise InputError(f"{self.name} has no stride. Leave it out, or use sliding or hf.")
        if stride and context and stride > context - self.overlap:
            raise InputError(
                f"a stride of {stride} would skip tokens in {self.name} with a context of "
                f"{context}. Use a stride of at most {context - self.overlap}."
            )


_OWN = Reading("none", parses_special_tokens=False)
_PACKED = Reading("eos", parses_special_tokens=False)
_DOCUMENTS = Reading("none", parses_special_tokens=True)
_ROWS = Reading("blank-line", parses_special_tokens=True)
_FILE = Reading("newline", parses_special_tokens=False)

RULES = {
    rule.name: rule
    for rule in (
        Rule("sliding", _OWN, _ROLLING, "bos-else-eos", 1, has_stride=True, restores_bos=True),
        Rule("chunked", _OWN, _STRIDED, "bos-else-eos", 1),
        Rule("single-pass", _OWN, _FIRST_ONLY, "bos-else-eos", 1),
        Rule("packed", _PACKED, _STRIDED, "bos-else-eos", 1),
        Rule("hf", _ROWS, _STRIDED, "added-bos", 0, has_stride=True),
        Rule("gptq", _ROWS, _WHOLE_CHUNKS, "added-bos", 0),
        Rule(
            "llama-cpp", _FILE, _HALF_CHUNKS, "added-bos", 0, restores_bos=True, default_context=512
        ),
        Rule("lm-eval", _DOCUMENTS, _ROLLING, "bos-else-eos", 1, unfed=1),
        Rule("paloma", _DOCUMENTS, _ROLLING, "eos", 1, unfed=1),
    )
}
# No job names it. A question has one window, and brings its own first token.
_OF_TASKS = Rule(TASK, _DOCUMENTS, _LAST_ONLY, "none", 1, unfed=1, default_context=4096)


@dataclass(frozen=True)
class Specials:
    """A tokenizer's special tokens."""

    bos: int | None
    eos: int | None
    adds_bos: bool


@dataclass(frozen=True)
class Windows:
    """Windows as columns: tokens `[start, end)`, of which `[first_target, end)` are scored."""

    start: Ints
    first_target: Ints
    end: Ints
    has_prefix: Mask
    """Whether the prefix token is put in front of those."""
    targets: Ints
    """How many are scored: fewer, where some belong to a prompt."""

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: slice | Mask) -> "Windows":
        return Windows(*(column[rows] for column in vars(self).values()))

    def moved(self, by: int) -> "Windows":
        places = self.start + by, self.first_target + by, self.end + by
        return Windows(*places, self.has_prefix, self.targets)

    def scoring_only(self, scored: Mask) -> "Windows":
        """Counts only these tokens as targets, and drops the windows that then have none."""
        before = np.append(0, np.cumsum(scored))
        targets = before[self.end] - before[self.first_target]
        return replace(self, targets=targets)[targets > 0]

    @property
    def lengths(self) -> Ints:
        return self.end - self.start + self.has_prefix


@dataclass(frozen=True)
class Windowing:
    """A protocol with its context and stride chosen."""

    protocol: str
    context: int
    stride: int | None = None
    max_windows: int | None = None

    @property
    def rule(self) -> Rule:
        return _OF_TASKS if self.protocol == TASK else RULES[self.protocol]

    @property
    def size(self) -> int:
        return self.context + self.rule.unfed

    @property
    def step(self) -> int:
        return self.stride or self.size - self.rule.overlap

    def prefix(self, specials: Specials) -> int | None:
        if self.rule.prefix == "none":
            return None
        if self.rule.prefix == "added-bos":
            return specials.bos if specials.adds_bos else None
        if self.rule.prefix == "eos" or specials.bos is None:
            return specials.eos
        return specials.bos

    def cut(self, lengths: Ints, specials: Specials, only: range | None = None) -> Windows:
        """Returns the windows of sequences that lie end to end, counted in tokens from the first.

        `only` keeps some of a single sequence's windows, by number, without making the rest.
        """
        shape = self.rule.shape
        prefixed = int(self.prefix(specials) is not None)
        n = lengths + prefixed
        counts = shape.count(n, self.size, self.step)
        if only is None:
            sequence = np.repeat(np.arange(len(n)), counts)
            k = np.arange(len(sequence)) - (np.cumsum(counts) - counts)[sequence]
        else:
            k = np.arange(only.start, min(only.stop, counts[0]))
            sequence = np.zeros_like(k)
        start, first_target, end = shape.bounds(n[sequence], k, self.size, self.step)

        # The prefix takes the first place of a window: its own, or that of a token it replaces.
        restored = self.rule.restores_bos and specials.adds_bos
        has_prefix = ((start == 0) & bool(prefixed)) | restored
        shift = (np.cumsum(lengths) - lengths)[sequence] - prefixed
        places = start + has_prefix + shift, first_target + shift, end + shift
        return Windows(*places, has_prefix, end - first_target)[first_target < end]
