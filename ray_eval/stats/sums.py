"""The sums of one shard: a row for each span, and a few small tallies."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ray_eval.corpus.tokens import Tokens
from ray_eval.stats.intervals import Floats
from ray_eval.windows import Ints

SPAN_BYTES = 4096
LOSS_BIN_NATS = 0.25
LOSS_BINS = 129  # the last has no upper end
TOKEN_COLUMNS = {
    "positions": "position",
    "token_ids": "token_id",
    "contexts": "context",
    "token_bytes": "bytes",
    "losses": "nll",
}


@dataclass(frozen=True)
class Losses:
    """One entry for each scored token, in the corpus's order."""

    places: Ints
    contexts: Ints
    """How many tokens it was predicted from."""
    nll: Floats


def sum_shard(
    tokens: Tokens,
    losses: Losses,
    facts: dict[str, Any],
    summed: dict[str, Floats],
    listed: dict[str, Any] | None,
) -> pa.Table:
    """`summed` holds more values of each token to add up.

    Unless `listed` is None, each span lists its tokens too, with those arrays beside them.
    """
    places, nll = losses.places, losses.nll
    document = tokens.document_at(places)
    first, after = tokens.document_starts[document], tokens.document_starts[document + 1]
    # An EOS has no byte of its own, and goes with the document's last.
    first_byte = np.minimum(tokens.byte_starts[places], tokens.byte_starts[after] - 1)
    span = (first_byte - tokens.byte_starts[first]) // SPAN_BYTES
    starts = np.flatnonzero(np.diff(document, prepend=-1) | np.diff(span, prepend=-1))
    bounds = np.append(starts, len(places))

    context_bin = np.log2(losses.contexts).astype(np.int64)
    columns = {
        "span": span[starts],
        "tokens": np.diff(bounds),
        "bytes": np.add.reduceat(tokens.bytes[places], starts, dtype=np.int64),
        "chars": np.add.reduceat(tokens.chars[places], starts, dtype=np.int64),
        "nll": np.add.reduceat(nll, starts),
        "nll_squared": np.add.reduceat(nll * nll, starts),
        # A bit for each range of contexts, so that a document in two shards counts once in each.
        "context_bins": np.bitwise_or.reduceat(1 << context_bin, starts),
    } | {name: np.add.reduceat(values, starts) for name, values in summed.items()}
    if listed is not None:
        kept = places - first, tokens.ids[places], losses.contexts, tokens.bytes[places], nll
        for name, values in (dict(zip(TOKEN_COLUMNS, kept, strict=True)) | listed).items():
            columns[name] = pa.ListArray.from_arrays(bounds, values)

    loss_bin = np.clip(nll / LOSS_BIN_NATS, 0, LOSS_BINS - 1).astype(np.int64)
    tallies = facts | {
        "tokens_by_context": np.bincount(context_bin).tolist(),
        "nll_by_context": np.bincount(context_bin, nll).tolist(),
        "tokens_by_loss": np.bincount(loss_bin).tolist(),
    }
    documents = tokens.documents.take(document[starts])
    described = dict(zip(documents.column_names, documents.columns, strict=True))
    # In the first row rather than in the file's metadata, which has no checksum.
    first_row = pa.array([json.dumps(tallies)] + [None] * (len(starts) - 1))
    return pa.table(described | columns | {"tallies": first_row})


def tallies_of(shard: pa.Table) -> dict[str, Any]:
    return dict(json.loads(shard["tallies"][0].as_py()))
