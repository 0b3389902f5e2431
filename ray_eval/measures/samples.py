"""What a sample of the documents says about the whole corpus, as columns and tables."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import Floats, exp, named, tokens_needed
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

    def of_text(self, nll: Floats) -> "Drawn":
        """Returns the same sample of the text alone, given the drawn documents' losses on that.

        It differs only for chats, and lacks those that are only tool calls.
        """
        if "text_tokens" not in self.documents:
            return self
        losses = np.zeros(len(self.documents))
        losses[self.sample.is_drawn] = nll
        tokens = self.documents["text_tokens"].to_numpy()
        documents = self.documents.with_columns(
            tokens="text_tokens",
            document_tokens=pl.col("document_tokens") - pl.col("tokens") + pl.col("text_tokens"),
        )
        rows = np.flatnonzero(tokens)
        return Drawn(documents[rows], replace(self.sample, nll=losses, tokens=tokens)[rows])

    def groups(self, text: "Drawn") -> pl.DataFrame:
        """Returns the `sample_groups` table, with documents dealt as a full result's are."""
        group = np.arange(len(self.documents)) % GROUPS
        size = np.bincount(group, self.documents["bytes"])
        rows = self.documents["document"].search_sorted(text.documents["document"]).to_numpy()
        nll = np.bincount(group[rows], text.sample.total.shares, len(size))
        return pl.DataFrame({"group": np.arange(len(nll)), "bytes": size, "nll": nll})

    def estimated(self, text: "Drawn", result: Row, domains: list[Row]) -> tuple[Row, list[Row]]:
        """Their sums stay those of what was scored, and their measures become the corpus's."""
        own = self.by_domain()
        own_text = text.by_domain()
        domains = [
            domain | _measures(own[domain["domain"]], own_text.get(domain["domain"]))
            for domain in domains
        ]
        result = result | _measures(self, text)
        for name in "ppl", "bpb":
            known = [row[name] for row in domains if row[name] is not None]
            is_whole = known and len(known) == len(own_text)
            result[f"macro_{name}"] = statistics.fmean(known) if is_whole else None
        return result | dict.fromkeys(["compressed_bytes", "description_bytes"]), domains

    def estimates(self) -> Row:
        """Returns the corpus's measures over all its scored tokens, unless it holds them all."""
        return _estimates(self.documents, self.sample)

    def by_domain(self) -> dict[str | None, "Drawn"]:
        return {
            self.documents["domain"][int(rows[0])]: Drawn(self.documents[rows], self.sample[rows])
            for rows in self.sample.by_domain()
            if len(rows)
        }


def _measures(scored: Drawn, text: Drawn | None) -> Row:
    if scored.sample.is_drawn.all():
        return {}
    row = text.estimates() if text and text.sample.is_drawn.any() else {}
    if "text_tokens" in scored.documents:
        of_all = scored.estimates()
        ends = [of_all[name] for name in ("ppl", "ppl_low", "ppl_high")]
        row |= named("emitted_loss", [end and math.log(end) for end in ends])
    return row | {"share_scored": scored.sample.share}


def _estimates(documents: pl.DataFrame, sample: Sample) -> Row:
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
    by_token = math.hypot(margin, sample.source_margin(documents["tokens"].to_numpy()))
    by_byte = math.hypot(margin, sample.source_margin(documents["bytes"].to_numpy()))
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
    }
