"""Turns a shard of a plan into windows of token ids."""

import threading
from typing import NamedTuple

import numpy as np

from ray_eval.corpus.shards import Shard, windows_of
from ray_eval.corpus.tokens import TokenizedCorpus, Tokens
from ray_eval.engines.base import Window
from ray_eval.spec.windows import Windowing, Windows
from ray_eval.store.corpora import read_outline, read_part
from ray_eval.store.store import Store


class Filled(NamedTuple):
    """A shard's windows with their ids. Places are counted within `tokens`."""

    cut: Windows
    tokens: Tokens
    windows: list[Window]


class ShardReader:
    """Neighbouring shards share their part, so it keeps the last. Several threads may call it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = threading.Lock()
        self._windows: tuple[object, Windows] | None = None
        self._tokens: tuple[object, Tokens] | None = None

    def read(self, corpus: TokenizedCorpus, windowing: Windowing, shard: Shard) -> Filled:
        with self._reading:
            cut = self._cut(corpus, windowing, shard.part)[shard.start : shard.stop]
            tokens = self._load(corpus, int(cut.start.min()), int(cut.end.max()))
        cut = cut.moved(-tokens.offset)
        return Filled(cut, tokens, _fill(cut, tokens, windowing.prefix(corpus.specials)))

    def _cut(self, corpus: TokenizedCorpus, windowing: Windowing, part: int) -> Windows:
        key = corpus.key, windowing, part
        if self._windows is None or self._windows[0] != key:
            outline = read_outline(self._store, corpus, part)
            self._windows = key, windows_of(corpus, part, outline, windowing)
        return self._windows[1]

    def _load(self, corpus: TokenizedCorpus, start: int, end: int) -> Tokens:
        parts = corpus.parts_holding(start, end)
        if self._tokens is None or self._tokens[0] != (corpus.key, parts):
            tables = [read_part(self._store, corpus, part) for part in parts]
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
