"""What a sample of the documents says about the whole corpus, as columns and tables."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
import polars as pl

from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import exp, named, tokens_needed
from ray_eval.stats.ranking import GROUPS
from ray_eval.store.columns import Row

_BOUNDS = "ppl_corpus_low", "ppl_corpus_high"


@dataclass(frozen=True)
class Drawn:
    documents: pl.DataFrame
    """The corpus's inventory."""
    sample: Sample

    def weights(self) -> pl.DataFrame:
        """Returns the `samples` table: how many documents each drawn one stands for."""
        every = self.documents.select(
            "document", "document_id", weight=1 / self.sample.probabilities
        )
        return every.filter(self.sample.is_drawn)

    def groups(self) -> pl.DataFrame:
        """Returns the `sample_groups` table, with documents dealt as a full result's are."""
        group = np.arange(len(self.documents)) % GROUPS
        nll = np.bincount(group, self.sample.total.shares)
        size = np.bincount(group, self.documents["bytes"])
        return pl.DataFrame({"group": np.arange(len(nll)), "bytes": size, "nll": nll})

    def estimated(self, result: Row, domains: list[Row]) -> tuple[Row, list[Row]]:
        """Their sums stay those of what was scored, and their measures become the corpus's."""
        parts = {self.documents["domain"][int(rows[0])]: rows for rows in self.sample.by_domain()}
        own_rows = [parts[domain["domain"]] for domain in domains]
        domains = [
            domain | _estimates(self.documents[rows], self.sample[rows])
            for domain, rows in zip(domains, own_rows, strict=True)
        ]
        result = result | _estimates(self.documents, self.sample)
        for name in "ppl", "bpb":
            known = [row[name] for row in domains if row[name] is not None]
            result[f"macro_{name}"] = statistics.fmean(known) if len(known) == len(parts) else None
        return result | dict.fromkeys(["compressed_bytes", "description_bytes"]), domains


def _estimates(documents: pl.DataFrame, sample: Sample) -> Row:
    from scipy.special import stdtrit

    if sample.is_drawn.all():
        return {}
    total = sample.total
    drawn = int(sample.is_drawn.sum())
    nll = max(total.value, 0)
    margin = total.margin()
    bits = math.log(2)
    tokens, size, chars = documents.select("tokens", "bytes", "chars").sum().row(0)
    words = documents["document_words"].sum() if documents["document_tokens"].sum() == tokens else 0

    def ends(within: float, per: float) -> list[float | None]:
        if not per or math.isinf(within):
            return [nll / per if per else None, None, None]
        return [nll / per, max(nll - within, 0) / per, (nll + within) / per]

    # The corpus is itself a draw from its source, and the two errors add.
    source_variance = sample.source_variance(documents["tokens"].to_numpy())
    t = float(stdtrit(max(drawn - 1, 1), 0.975))
    by_token = math.hypot(margin, t * math.sqrt(source_variance))
    by_byte = math.hypot(
        margin, t * math.sqrt(sample.source_variance(documents["bytes"].to_numpy()))
    )
    is_bounded = math.isfinite(margin)
    return {
        **named("ppl", [exp(end) for end in ends(by_token, tokens)]),
        **named("bpb", ends(by_byte, size * bits)),
        **dict(zip(_BOUNDS, map(exp, ends(margin, tokens)[1:]), strict=True)),
        "nll_se": math.sqrt(source_variance + total.variances.sum()) / tokens
        if is_bounded
        else None,
        "tokens_needed": tokens_needed(source_variance / tokens if is_bounded else None),
        "bits_per_token": nll / bits / tokens,
        "bpc": nll / bits / chars if chars else None,
        "word_ppl": exp(nll / int(words)) if words else None,
        "cluster_unit": "document",
        "clusters": drawn,
        "share_scored": sample.share,
    }
