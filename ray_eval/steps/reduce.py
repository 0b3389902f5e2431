"""Committed shards become tables. The `results` row comes last, and only then do the shards go."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa

from ray_eval.corpus.shards import Plan, Shard
from ray_eval.measures.base import Committed
from ray_eval.stats.withholding import withheld, withheld_in
from ray_eval.steps.assignment import Assignment
from ray_eval.store.replacing import replacing
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Row

TOKENS_PER_READ = 2**23  # which bounds the reducer's memory, and sizes the files of `tokens`
_SHARDS_PER_READ = 1024


def reduce(assignment: Assignment, plan: Plan, record: Row) -> list[Shard]:
    """Returns the shards that are missing or damaged, if any, in place of finishing."""
    folder = assignment.shards
    is_too_lossy = assignment.corpus.is_too_lossy(assignment.windowing)
    read = partial(_read, folder, plan.shards)
    shards = Committed(folder.store, assignment.corpus, is_too_lossy, read)
    try:
        if not assignment.is_finished():
            for sums in assignment.sums:
                sums.write(assignment.set_name, assignment.evaluation_id, read())
        if not assignment.is_round:
            write_tables(assignment, record | _of_plan(plan), shards)
            for sums in assignment.sums if assignment.replaces else ():
                sums.release(assignment.evaluation_id, but=[assignment.set_name])
    except _Lost as lost:
        if not assignment.is_finished():  # by another driver, which then deleted the shards
            for shard in lost.shards:
                folder.discard(shard)
            return lost.shards
    folder.clear_up()
    return []


def write_tables(assignment: Assignment, record: Row, shards: Committed) -> None:
    if not assignment.has_result():
        _write_result(assignment, record, shards)
    for measure in assignment.unconcluded():
        measure.conclude(shards)


def _of_plan(plan: Plan) -> Row:
    return {
        "windows": plan.windows,
        "tokens_fed": sum(shard.fed for shard in plan.shards),
        "full_context_share": plan.full_sequences / plan.sequences,
    }


@dataclass
class _Lost(Exception):
    shards: list[Shard]


def _write_result(assignment: Assignment, record: Row, shards: Committed) -> None:
    corpus, key = assignment.corpus, assignment.evaluation_id
    parts = [measure.reduce(shards) for measure in assignment.measures]
    row = corpus.skipped() | corpus.unread() | record
    row |= {name: value for part in parts for name, value in part.columns.items()}
    row |= {
        "prefix_token": assignment.windowing.prefix(corpus.specials),
        "tokenizer_fingerprint": corpus.tokenizer_fingerprint,
        "versions": json.dumps(assignment.versions),
    }
    replaced = shards.store.result_tables().keys() - {"baselines"}
    with replacing(shards.store, "results", key, replaced) as store:
        for name, frames in (table for part in parts for table in part.tables.items()):
            store.write_table(
                name, key, map(withheld_in, frames) if shards.is_too_lossy else frames
            )
        row["created_at"] = datetime.now(UTC)
        store.write_result(withheld(row) if shards.is_too_lossy else row)


def _read(folder: ShardFolder, shards: list[Shard]) -> Iterator[list[pa.Table]]:
    """Shards in order, a group at a time. Raises at the end with any that lack their targets."""
    lost = []
    size = max(1, min(_SHARDS_PER_READ, TOKENS_PER_READ // max(shard.targets for shard in shards)))
    with ThreadPoolExecutor(2 if folder.store.root.is_local else 32) as pool:
        for start in range(0, len(shards), size):
            group = shards[start : start + size]
            tables = list(pool.map(folder.read, group))
            for shard, table in zip(group, tables, strict=True):
                if table is None or table["tokens"].to_numpy().sum() != shard.targets:
                    lost.append(shard)
            if not lost:
                yield tables
    if lost:
        raise _Lost(lost)
