"""Adds committed shards up. The `results` row comes last, and only then do the shards go."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import polars as pl
import pyarrow as pa

from ray_eval.corpus.shards import Plan, Shard
from ray_eval.measures.base import Committed
from ray_eval.measures.divergence.measure import index_of_states
from ray_eval.spec.windows import TASK
from ray_eval.stats.withholding import withheld, withheld_in
from ray_eval.steps.assignment import Assignment
from ray_eval.store.columns import Columns, Row, text
from ray_eval.store.origins import write_records
from ray_eval.store.replacing import replacing
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.shards import ShardFolder

TOKENS_PER_READ = 2**23  # which bounds the reducer's memory, and sizes the files of `tokens`
_QUESTIONS_PER_READ = 2**12  # each takes more memory than its few scored tokens suggest
_SHARDS_PER_READ = 1024


@dataclass
class _LostShards(Exception):
    shards: list[Shard]


def reduce(assignment: Assignment, plan: Plan, record: Row) -> list[Shard]:
    """Ends a pass. If some shards are missing or damaged, it returns those instead."""
    folder = assignment.shards
    is_too_lossy = assignment.corpus.is_too_lossy(assignment.windowing)
    read = partial(_read, folder, plan.shards, _shards_per_read(assignment, plan))
    shards = Committed(
        assignment.store, assignment.corpus, is_too_lossy, read, grader=assignment.grader
    )
    try:
        if not assignment.is_finished():
            for sums in assignment.sums:
                sums.write(assignment.set_name, assignment.evaluation_id, read())
            if assignment.states:
                assignment.states.write_index(index_of_states(shards))
        if assignment.writes_result:
            write_tables(assignment, record | _columns_of(plan), shards)
        if assignment.writes_result and assignment.replaces:
            for sums in assignment.sums:
                sums.release(assignment.evaluation_id, but=[assignment.set_name])
    except _LostShards as lost:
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


def _columns_of(plan: Plan) -> Row:
    return {
        "windows": plan.windows,
        "tokens_fed": sum(shard.fed for shard in plan.shards),
        "full_context_share": plan.full_sequences / plan.sequences,
    }


def _write_result(assignment: Assignment, record: Row, shards: Committed) -> None:
    corpus = assignment.corpus
    key = assignment.evaluation_id
    row = corpus.skipped() | corpus.unread() | record
    row["prefix_token"] = assignment.windowing.prefix(corpus.specials)
    row["tokenizer_fingerprint"] = corpus.tokenizer_fingerprint
    row["records_id"] = write_records(assignment.store, corpus)
    row["versions"] = json.dumps(assignment.versions)

    tables: dict[str, Iterable[pl.DataFrame]] = {}
    declared: dict[str, Columns] = {}
    for measure in assignment.measures:
        reduced = measure.reduce(shards)
        row |= reduced.columns
        tables |= reduced.tables
        declared |= {name: text("evaluation_id") | own for name, own in measure.tables.items()}
    undeclared = (row.keys() - SCHEMAS["results"]) | (tables.keys() - SCHEMAS - declared.keys())
    if undeclared:
        raise ValueError(f"a measure gave the undeclared column or table {min(undeclared)!r}")
    for name, columns in declared.items():
        assignment.store.declare_table(name, columns)

    others = assignment.store.result_tables().keys() - {"baselines"}  # which need only the text
    with replacing(assignment.store, "results", key, others) as store:
        for name, frames in tables.items():
            shown = map(withheld_in, frames) if shards.is_too_lossy else frames
            store.write_table(name, key, shown, declared.get(name))
        row["created_at"] = datetime.now(UTC)
        store.write_result(withheld(row) if shards.is_too_lossy else row)


def _shards_per_read(assignment: Assignment, plan: Plan) -> int:
    size = min(_SHARDS_PER_READ, TOKENS_PER_READ // max(shard.targets for shard in plan.shards))
    if assignment.windowing.protocol == TASK:
        size = min(
            size, _QUESTIONS_PER_READ // max(shard.stop - shard.start for shard in plan.shards)
        )
    return max(size, 1)


def _read(folder: ShardFolder, shards: list[Shard], size: int) -> Iterator[list[pa.Table]]:
    """Yields the shards in order, a group at a time. Raises at the end if any were lost."""
    lost = []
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
        raise _LostShards(lost)
