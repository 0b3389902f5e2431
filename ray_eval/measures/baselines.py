"""What simple models and compressors make of a corpus. See docs/explaining.md."""

import gzip
import lzma
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.fingerprints import digest
from ray_eval.corpus import pieces, shards, tokens
from ray_eval.corpus.selection import Batch, as_read
from ray_eval.corpus.shards import Shard
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.base import Window
from ray_eval.measures.base import Measure, Text
from ray_eval.spec.job import Corpus, Job
from ray_eval.spec.windows import Reading, Windowing
from ray_eval.stats.intervals import exp
from ray_eval.store.cache import Cache, clear
from ray_eval.store.columns import Row
from ray_eval.store.records import Result
from ray_eval.store.schemas import TABLES
from ray_eval.store.shard_reader import Filled, ShardReader
from ray_eval.store.store import Store

BLOCK_BYTES = 16 * 2**20
_SHARDS_PER_COUNT = 8

_XZ = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": BLOCK_BYTES}]
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda text: gzip.compress(text, 9),
    "xz": lambda text: lzma.compress(text, filters=_XZ),
    "zstd": lambda text: pa.Codec("zstd", 19).compress(text, asbytes=True),
}


Group = tuple[int, list[Shard]]


class Baselines(Measure):
    """Models that share a tokenizer share the counting, and all share the compressing."""

    title = "baselines"
    needs_model = False

    @classmethod
    def covering(cls, job: Job, result: Result | None) -> Self | None:
        return cls() if job.baselines else None

    def conclude_from_text(self, text: Text, result: Result) -> None:
        if result.tokens:
            rows = _rows(result, _entropies_of(text), _sizes_of(text))
        else:  # Chats may be only tool calls.
            rows = pl.DataFrame(schema=TABLES["baselines"])
        text.store.write_table("baselines", result.evaluation_id, [rows])

    def forget(self, store: Store) -> None:
        clear(store, "baselines")

    def is_concluded(self, store: Store, evaluation_id: str) -> bool:
        return store.has_table("baselines", evaluation_id)


def _entropies_of(text: Text) -> Row:
    size = shards.MAX_SHARD_TOKENS
    cache = Cache(text.store, "baselines", digest([text.corpus.key, size, vars(text.windowing)]))

    def count() -> pl.DataFrame:
        every = text.plan(size).shards
        starts = range(0, len(every), _SHARDS_PER_COUNT)
        groups = [(at, every[at : at + _SHARDS_PER_COUNT]) for at in starts]
        counted = partial(_counted, cache, text.corpus, text.windowing)
        # The counts go through the store, and only their entropies come back.
        list(text.map(lambda group: len(counted(group)), groups))
        return next(text.map(lambda groups: _entropies(map(counted, groups)), [groups]))

    return cache.get("entropies", count).row(0, named=True)


def _counted(
    cache: Cache, corpus: TokenizedCorpus, windowing: Windowing, group: Group
) -> pl.DataFrame:
    name, some = group
    reader = ShardReader(cache.store)
    windows = (one for shard in some for one in _of_text(reader.read(corpus, windowing, shard)))
    return cache.get(name, lambda: _count_pairs(windows))


def _of_text(read: Filled) -> Iterator[Window]:
    """Yields a shard's windows with only the targets that count towards perplexity."""
    cut, tokens, windows = read
    for window, first, end in zip(windows, cut.first_target, cut.end, strict=True):
        if tokens.turn_parts is not None:
            window.targets[first - end :] &= tokens.is_text(slice(first, end))
        yield window


def _sizes_of(text: Text) -> Row:
    reading = text.windowing.rule.reading
    way = reading.is_one_document and reading.join, pieces.PIECE_BYTES, BLOCK_BYTES
    cache = Cache(
        text.store, "baselines", digest([text.files.fingerprint, way, tokens.CACHE_VERSION])
    )

    def compress() -> pl.DataFrame:
        compressed = partial(_compressed, cache, text.files.given, reading)
        return pl.concat(list(text.map(compressed, list(enumerate(text.batches()))))).sum()

    return cache.get("sizes", compress).row(0, named=True)


def _compressed(
    cache: Cache, corpus: Corpus, reading: Reading, numbered: tuple[int, Batch]
) -> pl.DataFrame:
    name, batch = numbered

    def compress() -> pl.DataFrame:
        return _compressed_sizes(one.text for one in as_read(batch, corpus, reading))

    return cache.get(
        name, lambda: pieces.read_patiently(batch.pieces, cache.store.patience, compress)
    )


def _compressed_sizes(texts: Iterable[str]) -> pl.DataFrame:
    """Returns one row: the texts' `bytes`, and what each compressor makes of them end to end."""
    sizes = Counter(dict.fromkeys(["bytes", *COMPRESSORS], 0))
    for block in _blocks(texts):
        sizes["bytes"] += len(block)
        sizes.update({name: len(compress(block)) for name, compress in COMPRESSORS.items()})
    return pl.DataFrame(dict(sizes))


def _blocks(texts: Iterable[str]) -> Iterator[bytes]:
    block = bytearray()
    for text in texts:
        block += text.encode()
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def _count_pairs(windows: Iterable[Window]) -> pl.DataFrame:
    """Counts how often each scored token follows each token, as the model was shown them."""
    pairs = np.concatenate([(ids[:-1] << 32 | ids[1:])[targets[1:]] for ids, targets in windows])
    return pl.DataFrame(np.unique(pairs, return_counts=True), ["pair", "count"])


def _entropies(counts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Returns one row: the least loss, in nats, that a `unigram` and a `bigram` model can have."""
    held: list[pl.DataFrame] = []
    for more in counts:
        held.append(more)
        if sum(map(len, held)) > 2 * len(held[0]):  # so that merging takes linear time in all
            held = [_merged(held)]
    pairs, count = _merged(held).sort("pair").to_numpy().T
    before, token = np.divmod(pairs, 2**32)
    of_token = np.bincount(token, count)[token]
    of_before = np.bincount(before, count)[before]
    return pl.DataFrame(
        {
            "unigram": np.sum(count * np.log(count.sum() / of_token)),
            "bigram": np.sum(count * np.log(of_before / count)),
        }
    )


def _merged(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("pair").sum()


def _rows(result: Result, entropy: Row, sizes: Row) -> pl.DataFrame:
    """Puts them in the result's units. Compressors have read the whole of each document."""
    tokens = result.tokens
    size = result.bytes
    uniform = {"uniform": tokens * math.log(result.vocabulary)} if result.vocabulary else {}
    rows = [
        {"baseline": name, "bytes": size, "bits": nll / math.log(2), "ppl": exp(nll / tokens)}
        for name, nll in (uniform | entropy | {"perfect": 0}).items()
    ]
    for name in COMPRESSORS:
        ppl = exp(8 * math.log(2) * sizes[name] / sizes["bytes"] * size / tokens)
        rows.append(
            {"baseline": name, "bytes": sizes["bytes"], "bits": 8.0 * sizes[name], "ppl": ppl}
        )
    bits = pl.col("bits")
    is_withheld = bool(result.bytes_lost) and result.bpb.value is None
    is_known = pl.col("baseline").is_in(list(COMPRESSORS)) | (not is_withheld)
    bpb = pl.when(is_known).then(bits / pl.col("bytes").replace(0, None))
    return pl.DataFrame(rows).with_columns(bpb=bpb, compressed_bytes=(bits / 8).ceil())
