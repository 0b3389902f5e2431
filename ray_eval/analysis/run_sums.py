"""Puts the sums of several runs side by side, on the documents that all of them scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from ray_eval.analysis.pairable import FEWEST_SAMPLED
from ray_eval.analysis.pairing import are_chats, as_judged, paired_spans, why_partly_compared
from ray_eval.analysis.scores import Score
from ray_eval.core.errors import InputError
from ray_eval.stats.answers import questions_of
from ray_eval.stats.intervals import Floats, cluster_sums
from ray_eval.stats.runs import Contrast, Sums
from ray_eval.store.records import Result
from ray_eval.store.store import Store

_KEYS = ["document", "span"]
_ANSWERS = ("acc", "acc_norm", "answer_share")


@dataclass(frozen=True)
class RunSums:
    """Each run's columns end in its number, as in `nll 0`. The reference's runs come first."""

    spans: pl.DataFrame
    questions: pl.DataFrame | None
    results: Sequence[Result]
    references: int
    has_same_tokens: bool
    is_on_all_parts: bool
    """Whether the loss per token covers all that a chat's assistant emits."""
    share_scored: float

    @classmethod
    def read(cls, references: Sequence[Result], candidates: Sequence[Result], store: Store) -> Self:
        """Pairs every run with the last, whose numbers, ids and domains the documents get."""
        results = [*references, *candidates]
        *others, last = results
        if len({one.seed for one in results if one.is_sample}) > 1 and len(others) > 1:
            raise InputError(
                f"The runs' samples of {last.corpus} were drawn with different seeds. Score them "
                "all with one."
            )
        pairs = [paired_spans(other, last, store) for other in others]
        has_same_tokens = all(pair.has_same_tokens for pair in pairs)
        is_on_all_parts = has_same_tokens and all(
            are_chats(other, last) and not why_partly_compared(pair.spans, other, last)
            for other, pair in zip(others, pairs, strict=True)
        )

        listed = pl.concat(
            pair.documents["document", "document_id", "domain", "weight"] for pair in pairs
        )
        documents = (
            listed.filter(pl.len().over("document") == len(pairs))
            .group_by("document")
            .agg(pl.first("document_id", "domain"), pl.max("weight"))
        )
        if len(documents) < (FEWEST_SAMPLED if any(one.is_sample for one in results) else 1):
            raise InputError(
                f"The runs share only {len(documents)} documents of {last.corpus}. Score them all "
                "in one job."
            )

        spans = pairs[0].spans.select(_KEYS)
        questions = documents.sort("document") if last.is_task else None
        sides = [*((pair, "reference_") for pair in pairs), (pairs[-1], "")]
        for number, (pair, side) in enumerate(sides):
            judged = as_judged(pair.spans, others[0], last) if is_on_all_parts else pair.spans
            own = {
                f"nll {number}": pair.spans[f"{side}nll"],
                f"bytes {number}": pair.spans[f"{side}bytes"],
                f"judged {number}": judged[f"{side}nll"],
                f"tokens {number}": judged["tokens" if is_on_all_parts else f"{side}tokens"],
            }
            spans = spans.join(pair.spans.select(*_KEYS, **own), _KEYS, "full", coalesce=True)
            if questions is not None:
                answers = questions_of(store.read_table("choices", results[number].evaluation_id))
                answers = answers.select(
                    pl.col("document").alias("own"), pl.col(_ANSWERS).name.suffix(f" {number}")
                )
                numbers = pair.documents.select("document", own=f"{side}document")
                questions = questions.join(numbers.join(answers, "own").drop("own"), "document")
        spans = spans.fill_null(0).join(documents, "document").sort(_KEYS)
        spans = spans.with_columns(bytes=f"bytes {len(others)}")
        share = min(pair.share_scored for pair in pairs)
        return cls(
            spans, questions, results, len(references), has_same_tokens, is_on_all_parts, share
        )

    @property
    def last(self) -> Result:
        return self.results[-1]

    @property
    def documents(self) -> int:
        return self.spans["document"].n_unique()

    @property
    def bytes(self) -> int:
        return int(self.spans["bytes"].sum())

    @property
    def tokens(self) -> int:
        return int(self.spans[f"tokens {len(self.results) - 1}"].sum())

    @property
    def clusters(self) -> tuple[str, int]:
        """Returns their unit and their number."""
        unit, by = cluster_sums(self.spans)
        return unit, len(by("bytes"))

    def by_domain(self) -> dict[str | None, Self]:
        groups = self.spans.group_by("domain", maintain_order=True)
        return {domain: replace(self, spans=spans) for (domain,), spans in groups}

    def bits_per_byte(self) -> Contrast:
        return self._loss("nll", "bytes").rescaled(0, math.log(2))

    def nats_per_token(self) -> Contrast:
        """If the tokenizers differ, the loss per byte is put into the last run's tokens."""
        if self.has_same_tokens:
            return self._loss("judged", "tokens")
        return self._loss("nll", "bytes").rescaled(0, self.tokens / self.bytes)

    def answers(self, measure: str) -> Contrast:
        assert self.questions is not None
        weights = self.questions["weight"].to_numpy()
        values = self.questions.select(self._columns(measure)).to_numpy().T
        contrast = self._contrast(values * weights, np.broadcast_to(weights, values.shape))
        return contrast.of_answers(len(weights))

    def in_suite(self, measure: str) -> Contrast:
        """Returns the scores that count towards a suite's."""
        if measure == "bpb":
            return self.bits_per_byte()
        return self.answers(measure).rescaled(self.last.answers.chance or 0, 1)

    def mean_documents(self) -> pl.DataFrame:
        """Returns each document's loss and bytes, as the mean over each side's runs."""
        means = {}
        for name in "nll", "bytes":
            columns = self._columns(name)
            means[f"reference_{name}"] = pl.mean_horizontal(columns[: self.references]).sum()
            means[name] = pl.mean_horizontal(columns[self.references :]).sum()
        documents = self.spans.group_by("document", maintain_order=True)
        return documents.agg(pl.first("document_id", "domain"), **means).cast({"bytes": pl.Int64})

    def _columns(self, name: str) -> list[str]:
        return [f"{name} {number}" for number in range(len(self.results))]

    def _loss(self, total: str, size: str) -> Contrast:
        _, by = cluster_sums(self.spans)
        return self._contrast(*(np.array([*map(by, self._columns(n))]) for n in (total, size)))

    def _contrast(self, totals: Floats, sizes: Floats) -> Contrast:
        count = self.references
        return Contrast.of(Sums(totals[:count], sizes[:count]), Sums(totals[count:], sizes[count:]))


def members_of(a: Sequence[Score], b: Sequence[Score], store: Store) -> list[RunSums]:
    """Returns the sums on each member of their suite, or on their one corpus."""
    return [
        RunSums.read([one.results[n] for one in a], [one.results[n] for one in b], store)
        for n in range(len(b[0].results))
    ]
