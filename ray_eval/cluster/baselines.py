"""Ray tasks count and compress a corpus for its baselines. Each keeps its answer in the store."""

from typing import Any

import polars as pl
import ray

from ray_eval import shards
from ray_eval.assignment import Assignment
from ray_eval.cluster import preparing
from ray_eval.cluster.context import Context
from ray_eval.cluster.preparing import ONE_CPU, RETRIES
from ray_eval.cluster.visibility import Landmarks, check_visible
from ray_eval.corpus import pieces, tokens
from ray_eval.corpus.selection import Batch
from ray_eval.evaluation import Evaluation
from ray_eval.fingerprints import digest
from ray_eval.job import Corpus
from ray_eval.shard_reader import ShardReader
from ray_eval.shards import Shard
from ray_eval.stats import baselines
from ray_eval.store.store import Store
from ray_eval.windows import Reading

_SHARDS_PER_COUNT = 8


def add_baselines(finished: list[Evaluation], context: Context) -> None:
    """Models that share a tokenizer share the counting, and all share the compressing."""
    store = context.store
    lacking = [*{e.id: e for e in finished if not store.has_table("baselines", e.id)}.values()]
    tokenizers, _ = preparing.load_tokenizers(lacking, context)
    corpora = preparing.tokenize_corpora(lacking, tokenizers, context)
    for evaluation in (e for e in lacking if e.id in corpora):
        context.progress.status(f"Working out the baselines of {evaluation.corpus.name}")
        corpus, cut = corpora[evaluation.id], evaluation.windowing
        counting = Assignment("", corpus, cut, shards.MAX_SHARD_TOKENS, {}, keep_tokens=False)
        found = _entropies(evaluation, counting, context), _sizes(evaluation, context)
        rows = baselines.baseline_rows(store.result(evaluation.id) or {}, *found)
        store.write_table("baselines", evaluation.id, [rows])


def _entropies(evaluation: Evaluation, counting: Assignment, context: Context) -> dict[str, Any]:
    folder = f"baselines/{digest([counting.way, vars(counting.windowing)])}"

    def count() -> pl.DataFrame:
        (plan,) = preparing.plan_shards([(evaluation, counting)], context)
        starts = range(0, len(plan.shards), _SHARDS_PER_COUNT)
        groups = {f"{folder}/{at}": plan.shards[at : at + _SHARDS_PER_COUNT] for at in starts}
        shared = context.landmarks, context.store, ray.put(counting)
        calls = [_count.remote(*shared, *group) for group in groups.items()]
        list(context.resources.gather(calls, ONE_CPU))
        merge = _merge.remote(*shared, groups)
        return pl.DataFrame(next(context.resources.gather([merge], ONE_CPU)))

    return context.store.cached(f"{folder}/entropies", count).row(0, named=True)


def _sizes(evaluation: Evaluation, context: Context) -> dict[str, Any]:
    files, reading = evaluation.corpus, evaluation.windowing.rule.reading
    way = reading.is_one_document and reading.join, pieces.PIECE_BYTES, baselines.BLOCK_BYTES
    folder = f"baselines/{digest([files.fingerprint, way])}"

    def compress() -> pl.DataFrame:
        shared = context.landmarks, context.store, ray.put(files.given), reading
        batches = enumerate(preparing.batches_of(files, reading, context))
        calls = [_compress.remote(*shared, batch, f"{folder}/{n}") for n, batch in batches]
        return pl.concat(list[pl.DataFrame](context.resources.gather(calls, ONE_CPU))).sum()

    return context.store.cached(f"{folder}/sizes", compress).row(0, named=True)


def _counted(store: Store, counting: Assignment, name: str, some: list[Shard]) -> pl.DataFrame:
    reader = ShardReader(store)
    windows = (window for shard in some for window in reader.read(counting, shard).windows)
    return store.cached(name, lambda: baselines.count_pairs(windows))


@ray.remote(max_retries=RETRIES)
def _count(
    landmarks: Landmarks, store: Store, counting: Assignment, name: str, some: list[Shard]
) -> None:
    check_visible(landmarks)
    _counted(store, counting, name, some)


@ray.remote(max_retries=RETRIES)
def _merge(
    landmarks: Landmarks, store: Store, counting: Assignment, groups: dict[str, list[Shard]]
) -> pl.DataFrame:
    check_visible(landmarks)
    return baselines.entropies(_counted(store, counting, *group) for group in groups.items())


@ray.remote(max_retries=RETRIES)
def _compress(
    landmarks: Landmarks, store: Store, corpus: Corpus, reading: Reading, batch: Batch, name: str
) -> pl.DataFrame:
    def compress() -> pl.DataFrame:
        return baselines.compressed_sizes(d.text for d in tokens.as_read(batch, corpus, reading))

    return store.cached(name, lambda: preparing.read_patiently(landmarks, store, batch, compress))
