"""The fixes whose results cannot be told from their rows, but only from a job's files.

A fix's name enters the ids that it concerns, so no earlier result stands in for them. Never rename
one. store/formats.py has the fixes that a row can show.
"""

import polars as pl

from ray_eval.corpus.listing import CorpusFiles
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.sources import Merged, Restored
from ray_eval.spec.windows import TASK
from ray_eval.store.formats import TOKEN_IDS, Fix

Fixes = dict[str, Fix]
"""By name."""

# Of Transformers' architectures, these go by a token's place in the row, and not by its position.
_GO_BY_PLACE = ("llama4", "llama4_text", "doge")


def fixes_to_model(checkpoint: Checkpoint, engine: str, protocol: str) -> Fixes:
    """Returns those that can change the loss on the same tokens."""
    fixes = {}
    weights = checkpoint.weights
    is_this_model = pl.col("model_source") == str(weights)
    if checkpoint.given.series:  # Its earlier steps, which may be gone, were of the same kind.
        is_this_model |= pl.col("series") == checkpoint.given.series
    if isinstance(weights, Merged) and weights.depends_on_tying:
        fixes["tying"] = Fix(4, "an adapter's embeddings were not merged as in PEFT", is_this_model)
    if isinstance(weights, Restored) and weights.has_own_config:
        fixes["own config"] = Fix(4, "a checkpoint's own config was not used", is_this_model)

    config = checkpoint.config
    may_go_by_place = config.get("model_type") in _GO_BY_PLACE or (
        checkpoint.given.trust_remote_code and "auto_map" in config
    )
    if may_go_by_place and (engine, protocol) == ("torch", TASK):
        were_shared = is_this_model & (pl.col("engine") == engine) & (pl.col("protocol") == TASK)
        fixes["rows"] = Fix(4, "shared prefixes could change this model's scores", were_shared)
    return fixes


def fixes_to_corpus(corpus: CorpusFiles) -> Fixes:
    """Returns those that can change its tokens."""
    if corpus.files[0].format == "tokens" and not corpus.given.token_dtype:
        is_this_corpus = pl.col("corpus_fingerprint") == corpus.fingerprint
        return {"separators": TOKEN_IDS._replace(could_change=is_this_corpus)}
    return {}
