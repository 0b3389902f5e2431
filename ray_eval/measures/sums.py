"""A shard's table: a row for each span, with what every measure adds up, lists and tallies.

In a chat, a span has a row for each run of tokens in one part of a turn, with its `turn_part`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from ray_eval.corpus.segments import TEXT_PARTS
from ray_eval.corpus.shards import Shard
from ray_eval.corpus.tokens import Tokens
from ray_eval.engines.base import Scores, Window
from ray_eval.spec.windows import Ints, Mask
from ray_eval.stats.intervals import Floats

SPAN_BYTES = 4096
_MOST_BINS = 256
TOKEN_COLUMNS = {
    "positions": "position",
    "token_ids": "token_id",
    "contexts": "context",
    "token_bytes": "bytes",
    "losses": "nll",
}
IS_TEXT = pl.col("turn_part").is_in([part.value for part in TEXT_PARTS])

ByToken = Mapping[str, NDArray[Any]]
"""Named arrays with an entry for each scored token."""


@dataclass(frozen=True)
class ScoredShard:
    """Its arrays have an entry for each scored token, in the corpus's order."""

    shard: Shard
    tokens: Tokens
    windows: list[Window]
    scores: list[Scores]
    """By window, from the measure's own pass where it has one."""
    places: Ints
    """Within `tokens`."""
    contexts: Ints
    """How many tokens it was predicted from."""
    nll: Floats
    facts: dict[str, Any]
    """About the engine that scored it."""

    @property
    def context_bins(self) -> Ints:
        return np.log2(self.contexts).astype(np.int64)

    @property
    def is_text(self) -> Mask:
        """Says which tokens count towards perplexity: all, but for some parts of a chat."""
        if self.tokens.turn_parts is None:
            return np.ones(len(self.places), bool)
        return self.tokens.is_text(self.places)

    def all(self, name: str) -> NDArray[Any]:
        return np.concatenate([score[name] for score in self.scores])

    def token_lists(self) -> dict[str, NDArray[Any]]:
        tokens = self.tokens
        places = self.places
        positions = places - tokens.document_starts[tokens.document_at(places)]
        sizes = tokens.bytes[places].astype(np.int32)
        kept = positions, tokens.ids[places], self.contexts, sizes, self.nll
        return dict(zip(TOKEN_COLUMNS, kept, strict=True))


@dataclass(frozen=True)
class Sums:
    """One measure's part of a shard."""

    summed: ByToken = field(default_factory=dict)
    """Added up by span."""
    listed: ByToken = field(default_factory=dict)
    """Kept whole, as a list in each span."""
    tallies: Mapping[str, Any] = field(default_factory=dict)
    """Small values about the whole shard, which JSON can hold. No document can take them along."""
    binned: Mapping[str, tuple[Ints, Floats | None]] = field(default_factory=dict)
    """Each token's bin, and perhaps a value. A span lists its bins, their `_tokens` and `_sums`."""
    repeated: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The same in every span."""
    by_window: Mapping[str, pa.Array] = field(default_factory=dict)
    """A span gets the entry of the window that it begins in."""


def shard_table(scored: ScoredShard, parts: Sequence[Sums]) -> pa.Table:
    tokens = scored.tokens
    places = scored.places
    document = tokens.document_at(places)
    first = tokens.document_starts[document]
    after = tokens.document_starts[document + 1]
    # An EOS has no byte of its own, and goes with the document's last.
    first_byte = np.minimum(tokens.byte_starts[places], tokens.byte_starts[after] - 1)
    span = (first_byte.astype(np.int64) - tokens.byte_starts[first]) // SPAN_BYTES
    changes = np.diff(document, prepend=-1) | np.diff(span, prepend=-1)
    if tokens.turn_parts is not None:
        span = np.maximum(span, 0)  # A chat that is only tool calls has no last byte.
        changes |= np.diff(tokens.turn_parts[places], prepend=-1)
    starts = np.flatnonzero(changes)
    bounds = np.append(starts, len(places))

    documents = tokens.documents.take(document[starts])
    columns = dict(zip(documents.column_names, documents.columns, strict=True)) | {
        "span": span[starts],
        "tokens": np.diff(bounds),
        "bytes": np.add.reduceat(tokens.bytes[places], starts, dtype=np.int64),
        "chars": np.add.reduceat(tokens.chars[places], starts, dtype=np.int64),
        # A bit for each range of contexts, so that a document in two shards counts once in each.
        "context_bins": np.bitwise_or.reduceat(1 << scored.context_bins, starts),
    }
    if tokens.turn_parts is not None:
        columns["turn_part"] = tokens.turn_parts[places[starts]]
    tallies: dict[str, Any] = {}
    ends = np.cumsum([len(score["logprob"]) for score in scored.scores])
    windows = ends.searchsorted(starts, "right")
    for part in parts:
        columns |= {name: np.add.reduceat(values, starts) for name, values in part.summed.items()}
        columns |= {name: pa.ListArray.from_arrays(bounds, v) for name, v in part.listed.items()}
        columns |= {name: pa.repeat(value, len(starts)) for name, value in part.repeated.items()}
        columns |= {name: values.take(windows) for name, values in part.by_window.items()}
        for name, (bins, values) in part.binned.items():
            columns |= {name + end: one for end, one in _by_bin(bounds, bins, values).items()}
        tallies |= part.tallies
    # In the first row rather than in the file's metadata, which has no checksum.
    first_row = pa.array([json.dumps(tallies)] + [None] * (len(starts) - 1), pa.string())
    return pa.table(columns | {"tallies": first_row})


def _by_bin(bounds: Ints, bins: Ints, values: Floats | None) -> dict[str, pa.Array]:
    first_cells = np.arange(len(bounds)) * _MOST_BINS
    cell = np.repeat(first_cells[:-1], np.diff(bounds)) + bins
    cells, counts = np.unique(cell, return_counts=True)
    lists = {"": (cells % _MOST_BINS).astype(np.uint8), "_tokens": counts.astype(np.int32)}
    if values is not None:
        lists["_sums"] = np.bincount(cells.searchsorted(cell), values)
    offsets = cells.searchsorted(first_cells)
    return {end: pa.ListArray.from_arrays(offsets, one) for end, one in lists.items()}


def tallies_of(shard: pa.Table) -> dict[str, Any]:
    return dict(json.loads(shard["tallies"][0].as_py()))


def frame_of(shards: list[pa.Table], columns: list[str]) -> pl.DataFrame:
    return pl.DataFrame(pa.concat_tables(one.select(columns) for one in shards).combine_chunks())


def is_of_chats(shard: pa.Table) -> bool:
    return "turn_part" in shard.column_names


def text_frame_of(shards: list[pa.Table], columns: list[str]) -> pl.DataFrame:
    """Does as `frame_of`, without the parts of a chat that are not text."""
    if not is_of_chats(shards[0]):
        return frame_of(shards, columns)
    return frame_of(shards, [*columns, "turn_part"]).filter(IS_TEXT).drop("turn_part")


def run_starts(rows: pl.DataFrame, keys: list[str]) -> Ints:
    """Returns where each run of equal keys starts. A group_by would not keep a sum's order."""
    changes = np.any([np.diff(rows[key].to_numpy(), prepend=-1) != 0 for key in keys], axis=0)
    return np.flatnonzero(changes)
