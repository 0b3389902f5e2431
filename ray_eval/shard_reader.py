"""Turns a shard of a plan into windows of token ids."""

import threading
from typing import NamedTuple

import numpy as np

from ray_eval.assignment import Assignment
from ray_eval.corpus.tokens import TokenizedCorpus, Tokens
from ray_eval.engines.base import Window
from ray_eval.shards import Shard, windows_of
from ray_eval.store.store import Store
from ray_eval.windows import Windows


class Filled(NamedTuple):
    """A shard's windows with their ids. Places are counted within `tokens`."""

    cut: Windows
    tokens: Tokens
    windows: list[Window]


class ShardReader:
    """Neighbouring shards share their part, so it keeps the last. Several threads may call it."""

    def __init__(self, store: Store) -> None:
        self._store, self._reading = store, threading.Lock()
        self._windows: tuple[object, Windows] | None = None
        self._tokens: tuple[object, Tokens] | None = None

    def read(self, assignment: Assignment, shard: Shard) -> Filled:
        with self._reading:
            cut = self._cut(assignment, shard.part)[shard.start : shard.stop]
            tokens = self._load(assignment.corpus, int(cut.start.min()), int(cut.end.max()))
        cut, prefix = (
            cut.moved(-tokens.offset),
            assignment.windowing.prefix(assignment.corpus.specials),
        )
        return Filled(cut, tokens, _fill(cut, tokens, prefix))

    def _cut(self, assignment: Assignment, part: int) -> Windows:
        corpus, key = assignment.corpus, (assignment.corpus.key, assignment.windowing, part)
        if self._windows is None or self._windows[0] != key:
            outline = self._store.read_outline(corpus, part)
            self._windows = key, windows_of(corpus, part, outline, assignment.windowing)
        return self._windows[1]

    def _load(self, corpus: TokenizedCorpus, start: int, end: int) -> Tokens:
        parts = corpus.parts_holding(start, end)
        if self._tokens is None or self._tokens[0] != (corpus.key, parts):
            tables = [self._store.read_part(corpus, part) for part in parts]
            self._tokens = (corpus.key, parts), Tokens(corpus, parts, tables)
        return self._tokens[1]


def _fill(cut: Windows, tokens: Tokens, prefix: int | None) -> list[Window]:
    windows = []
    for start, first, end, has_prefix, _ in zip(
        *(c.tolist() for c in vars(cut).values()), strict=True
    ):
        ids = np.empty(end - start + has_prefix, np.int64)
        ids[int(has_prefix) :] = tokens.ids[start:end]
        if has_prefix:
            ids[0] = prefix
        targets = np.zeros(len(ids), bool)
        targets[first - end :] = True if tokens.scored is None else tokens.scored[first:end]
        windows.append(Window(ids, targets))
    return windows
