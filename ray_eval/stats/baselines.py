"""What simple models and compressors make of a corpus. See docs/explaining.md."""

import gzip
import lzma
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.engines.base import Window
from ray_eval.stats.intervals import exp
from ray_eval.store.store import Row

BLOCK_BYTES = 16 * 2**20

_XZ = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": BLOCK_BYTES}]
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda text: gzip.compress(text, 9),
    "xz": lambda text: lzma.compress(text, filters=_XZ),
    "zstd": lambda text: pa.Codec("zstd", 19).compress(text, asbytes=True),
}


def compressed_sizes(texts: Iterable[str]) -> pl.DataFrame:
    """One row: the `bytes` of the texts end to end, and what each compressor makes of them."""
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


def count_pairs(windows: Iterable[Window]) -> pl.DataFrame:
    """How often each scored token follows each token, as the model was shown them."""
    pairs = np.concatenate([(ids[:-1] << 32 | ids[1:])[targets[1:]] for ids, targets in windows])
    return pl.DataFrame(np.unique(pairs, return_counts=True), ["pair", "count"])


def entropies(counts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """One row: the least loss, in nats, that a `unigram` and a `bigram` model can have."""
    held: list[pl.DataFrame] = []
    for more in counts:
        held.append(more)
        if sum(map(len, held)) > 2 * len(held[0]):  # so that merging takes linear time in all
            held = [_merged(held)]
    pairs, count = _merged(held).sort("pair").to_numpy().T
    before, token = np.divmod(pairs, 2**32)
    of_token, of_before = (np.bincount(ids, count)[ids] for ids in (token, before))
    return pl.DataFrame(
        {
            "unigram": np.sum(count * np.log(count.sum() / of_token)),
            "bigram": np.sum(count * np.log(of_before / count)),
        }
    )


def _merged(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("pair").sum()


def baseline_rows(result: Row, entropy: Row, sizes: Row) -> pl.DataFrame:
    """In the units of an evaluation. Compressors have read the whole of each document."""
    tokens, size = result["tokens"], result["bytes"]
    uniform = {"uniform": tokens * math.log(result["vocabulary"])} if result["vocabulary"] else {}
    rows = [
        {"baseline": name, "bytes": size, "bits": nll / math.log(2), "ppl": exp(nll / tokens)}
        for name, nll in (uniform | entropy | {"perfect": 0}).items()
    ]
    for name in COMPRESSORS:
        ppl = exp(8 * math.log(2) * sizes[name] / sizes["bytes"] * size / tokens)
        rows.append(
            {"baseline": name, "bytes": sizes["bytes"], "bits": 8.0 * sizes[name], "ppl": ppl}
        )
    bits, of = pl.col("bits"), pl.col("bytes").replace(0, None)
    return pl.DataFrame(rows).with_columns(bpb=bits / of, compressed_bytes=(bits / 8).ceil())
