"""What happens to shards, wherever they run: scored, committed, and at last reduced."""

import itertools
import json
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ray_eval.assignment import Assignment, BadScores, holds_all
from ray_eval.corpus.tokens import Tokens
from ray_eval.engines.base import Engine, Scores, Window
from ray_eval.shard_reader import ShardReader
from ray_eval.shards import Plan, Shard
from ray_eval.stats import confidence
from ray_eval.stats.intervals import Floats
from ray_eval.stats.reduce import Reduction, token_rows
from ray_eval.stats.sums import Losses, sum_shard
from ray_eval.store.store import Row, Store
from ray_eval.windows import Windows

_TOKENS_PER_READ = 2**23  # which bounds the reducer's memory, and sizes the files of `tokens`
_SHARDS_PER_READ = 1024


class Scorer:
    """Takes shards from token ids to committed sums.

    Several threads may call it. One's shard is then read or written while the engine has another's.
    """

    def __init__(
        self, engine: Engine, engine_thread: Executor, store: Store, weight_bytes: int | None = None
    ) -> None:
        self._engine, self._engine_thread, self._store = engine, engine_thread, store
        self._reader, self._weight_bytes = ShardReader(store), weight_bytes

    def score(self, assignment: Assignment, shard: Shard, one_by_one: bool = False) -> None:
        """`one_by_one` notes each window before it is scored, to find the one that is fatal."""
        if self._store.holds(f"{assignment.folder}/{shard.name}"):
            return  # by another driver, or by a worker that was given up on
        cut, tokens, windows = self._reader.read(assignment, shard)
        ask = assignment.asker(self._store, shard, windows)

        def ask_engine() -> tuple[list[Scores], float]:
            began, scores = time.monotonic(), []
            if one_by_one:
                for number, first in enumerate(cut.first_target):
                    self._store.note_suspect(assignment.folder, shard.name, _name(tokens, first))
                    scores += ask(self._engine, slice(number, number + 1))
            else:
                scores = ask(self._engine, slice(None))
            return scores, time.monotonic() - began

        scores, seconds = self._engine_thread.submit(ask_engine).result()
        logprobs = [np.asarray(score["logprob"], np.float64) for score in scores]
        losses = _losses(cut, windows, tokens, logprobs)
        facts: dict[str, Any] = {
            "hardware": self._engine.hardware,
            "method": self._engine.method,
            "seconds": seconds,
            "weight_bytes": self._weight_bytes,
        }
        summed = {}
        if assignment.temperatures:
            summed = confidence.summed(tokens, losses, scores)
            facts |= confidence.tallied(tokens, losses, scores)
        lists_tokens = assignment.keep_tokens or assignment.always_lists_tokens
        more = assignment.take(self._store, shard, windows, scores)
        sums = sum_shard(tokens, losses, facts, summed, more if lists_tokens else None)
        self._store.commit(assignment.folder, shard.name, sums)


def _losses(cut: Windows, windows: list[Window], tokens: Tokens, logprobs: list[Floats]) -> Losses:
    wanted = cut.targets
    for first, count, given in itertools.zip_longest(cut.first_target, wanted, logprobs):
        if given is None or given.shape != (count,):
            size = 0 if given is None else given.size
            raise BadScores(
                f"the engine gave {size} of {count} log-probs for {_name(tokens, first)}."
            )
    window = np.repeat(np.arange(len(cut)), wanted)
    fed_before = np.cumsum(cut.lengths) - cut.lengths
    contexts = np.flatnonzero(np.concatenate([one.targets for one in windows])) - fed_before[window]
    places, nll = (cut.end - cut.lengths)[window] + contexts, -np.concatenate(logprobs)
    for bad in np.flatnonzero(~np.isfinite(nll))[:1]:
        raise BadScores(
            f"the log-prob of {tokens.describe(places[bad])} is {-nll[bad]}. Check that the "
            "model's files lack no weight and hold no NaN, or try a wider dtype."
        )
    return Losses(places, contexts, nll)


def _name(tokens: Tokens, first_target: int) -> str:
    return f"the window that scores from {tokens.describe(first_target)}"


def finish(store: Store, assignment: Assignment, plan: Plan, record: Row) -> list[Shard]:
    """Writes the tables, then the result, and only then deletes the shards.

    Returns the shards that are missing or damaged, if any, in place of all that.
    """

    def has_result() -> bool:  # perhaps from another driver
        row = store.result(assignment.evaluation_id)
        is_new = row is not None and row["created_at"] != assignment.replaces
        return is_new and holds_all(row, assignment.keep_tokens, assignment.temperatures)

    try:
        if not has_result():
            _reduce(store, assignment, plan, record)
        if not assignment.is_concluded(store):
            assignment.conclude(store, _read(store, assignment.folder, plan.shards))
    except _Lost as lost:
        if not (has_result() and assignment.is_concluded(store)):
            for shard in lost.shards:
                store.discard_shards(f"{assignment.folder}/{shard.name}")
            return lost.shards
    for folder in assignment.spent_folders:
        store.discard_shards(folder)
    return []


@dataclass
class _Lost(Exception):
    shards: list[Shard]


def _reduce(store: Store, assignment: Assignment, plan: Plan, record: Row) -> None:
    reduction, corpus = Reduction(), assignment.corpus
    tempered = assignment.temperatures and confidence.ConfidenceReduction(assignment.temperatures)
    for shards in _read(store, assignment.folder, plan.shards):
        reduction.add(shards)
        if tempered:
            tempered.add(shards)
    if assignment.keep_tokens:
        groups = _read(store, assignment.folder, plan.shards)
        store.write_table("tokens", assignment.evaluation_id, map(token_rows, groups))

    measured, tables = reduction.finish(sum(part.targets for part in corpus.parts))
    if tempered:
        columns, more = tempered.finish(store.tokenizer(corpus.tokenizer_fingerprint).spell_next)
        measured |= columns | {"temperatures": json.dumps(assignment.temperatures)}
        tables |= more
    for name, table in tables.items():
        store.write_table(name, assignment.evaluation_id, [table])
    for name in (
        ("temperatures", "costliest_tokens") if assignment.replaces and not tempered else ()
    ):
        store.write_table(name, assignment.evaluation_id, [])  # they were the replaced result's
    store.write_result(
        record
        | measured
        | corpus.skipped()
        | {
            "windows": plan.windows,
            "full_context_share": plan.full_sequences / plan.sequences,
            "prefix_token": assignment.windowing.prefix(corpus.specials),
            "tokenizer_fingerprint": corpus.tokenizer_fingerprint,
            "versions": json.dumps(assignment.versions),
            "has_tokens": assignment.keep_tokens,
            "created_at": datetime.now(UTC),
        }
    )


def _read(store: Store, folder: str, shards: list[Shard]) -> Iterator[list[pa.Table]]:
    """Shards in order, a group at a time. Raises at the end with any that lack their targets."""
    lost = []
    size = max(1, min(_SHARDS_PER_READ, _TOKENS_PER_READ // max(shard.targets for shard in shards)))
    with ThreadPoolExecutor(2 if store.root.is_local else 32) as pool:
        for start in range(0, len(shards), size):
            group = shards[start : start + size]
            tables = list(pool.map(lambda shard: store.read_shard(folder, shard.name), group))
            for shard, table in zip(group, tables, strict=True):
                if table is None or table["tokens"].to_numpy().sum() != shard.targets:
                    lost.append(shard)
            if not lost:
                yield tables
    if lost:
        raise _Lost(lost)
