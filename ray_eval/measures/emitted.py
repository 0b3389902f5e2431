"""The loss on all that a chat's assistant emits, beside the loss on its text."""

import math

import numpy as np
import polars as pl

from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.measures.base import Committed
from ray_eval.measures.sums import IS_TEXT, frame_of
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import cluster_sums, named, ratio_of_sums
from ray_eval.store.columns import Row

_GROUPS = {"emitted": pl.lit(True)} | {
    part.label: pl.col("turn_part") == part.value for part in EMITTED_PARTS
}
SUMS = tuple(f"{group}_{name}" for group in _GROUPS for name in ("tokens", "nll"))


def with_sums_by_part(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives rows of shards the columns `SUMS`, and leaves only the text in the usual sums."""
    by_part = {
        f"{group}_{name}": pl.col(name) * is_in_group
        for group, is_in_group in _GROUPS.items()
        for name in ("tokens", "nll")
    }
    of_text = pl.col("tokens", "nll", "nll_squared", "context_bins") * IS_TEXT
    return rows.with_columns(of_text, **by_part).drop("turn_part")


def text_sample(shards: Committed) -> Sample | None:
    """Returns a sample of chats with the losses on their text alone, and None for any other."""
    drawn = shards.drawn
    if not drawn or "text_tokens" not in drawn.documents:
        return None
    columns = ["document", "nll", "turn_part"]
    rows = pl.concat(frame_of(group, columns) for group in shards.read())
    documents = rows.group_by("document", maintain_order=True).agg(
        pl.col("nll").filter(IS_TEXT).sum()
    )
    return drawn.of_text(documents["nll"].to_numpy()).sample


def emitted_measures(spans: pl.DataFrame) -> Row:
    """Returns the columns of `Emitted`. A sample's spans have a `weight`."""
    _, by = cluster_sums(spans)
    row = named("emitted_loss", ratio_of_sums(by("emitted_nll"), by("emitted_tokens")).ends)
    row["emitted_nll"] = math.fsum(spans["emitted_nll"])
    for group in _GROUPS:
        row[f"{group}_tokens"] = int(spans[f"{group}_tokens"].sum())
    for part in EMITTED_PARTS:
        tokens = np.sum(by(f"{part.label}_tokens"))
        row[f"{part.label}_loss"] = np.sum(by(f"{part.label}_nll")) / tokens if tokens else None
    return row
