"""Puts the sums of several runs side by side, on the documents that all of them scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from ray_eval.analysis.pairable import FEWEST_SAMPLED
from ray_eval.analysis.pairing import (
    PairedSums,
    are_chats,
    as_judged,
    paired_spans,
    why_partly_compared,
)
from ray_eval.analysis.scores import Score
from ray_eval.core.errors import InputError
from ray_eval.stats.intervals import Floats, cluster_sums
from ray_eval.stats.runs import Contrast, Sums
from ray_eval.store.questions import stored_questions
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
    def read(
        cls,
        references: Sequence[Result],
        candidates: Sequence[Result],
        store: Store,
        is_text_only: bool,
    ) -> Self:
        """Pairs every run with the last, whose numbers, ids and domains the documents get."""
        results = [*references, *candidates]
        *others, last = results
        pairs = [paired_spans(other, last, store) for other in others]
        documents = _shared_by_all(results, pairs)
        has_same_tokens = all(pair.has_same_tokens for pair in pairs)
        is_on_all_parts = (
            has_same_tokens
            and not is_text_only
            and all(
                are_chats(other, last) and not why_partly_compared(pair.spans, other, last)
                for other, pair in zip(others, pairs, strict=True)
            )
        )

        spans = pairs[0].spans.select(_KEYS)
        questions = documents if last.is_task else None
        # Each run's pair, and how its columns begin there.
        places = [*((pair, "reference_") for pair in pairs), (pairs[-1], "")]
        for number, (pair, prefix) in enumerate(places):
            judged = as_judged(pair.spans, others[0], last) if is_on_all_parts else pair.spans
            own = {
                f"nll {number}": pair.spans[f"{prefix}nll"],
                f"bytes {number}": pair.spans[f"{prefix}bytes"],
                f"judged {number}": judged[f"{prefix}nll"],
                f"tokens {number}": judged["tokens"],
            }
            spans = spans.join(pair.spans.select(*_KEYS, **own), _KEYS, "full", coalesce=True)
            if questions is not None:
                numbers = pair.documents.select("document", own=f"{prefix}document")
                questions = questions.join(
                    _answers(results[number], numbers, number, store), "document"
                )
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
        return contrast if measure == "answer_share" else contrast.of_answers(len(weights))

    def as_member(self, measure: str, score: Score) -> Contrast:
        """Returns the scores that count towards a suite's."""
        if measure == "bpb":
            return self.bits_per_byte()
        return self.answers(measure).rescaled(score.floor_of(self.last), 1)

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


def members_of(
    a: Sequence[Score], b: Sequence[Score], store: Store, is_text_only: bool = False
) -> list[RunSums]:
    """Returns the sums on each member of their suite, or on their one corpus."""
    return [
        RunSums.read(
            [one.results[n] for one in a], [one.results[n] for one in b], store, is_text_only
        )
        for n in range(len(b[0].results))
    ]


def _shared_by_all(results: Sequence[Result], pairs: Sequence[PairedSums]) -> pl.DataFrame:
    """Returns the documents that are in every pair, with the weights that allow for sampling."""
    corpus = results[-1].corpus
    samples = [result for result in results if result.is_sample]
    if len({sample.seed for sample in samples}) > 1 and len(pairs) > 1:
        raise InputError(
            f"The runs' samples of {corpus} were drawn with different seeds. Use one for all."
        )
    columns = ["document", "document_id", "domain", "weight"]
    listed = pl.concat(pair.documents.select(columns) for pair in pairs)
    shared = listed.filter(pl.len().over("document") == len(pairs)).group_by("document")
    documents = shared.agg(pl.first("document_id", "domain"), pl.max("weight")).sort("document")
    if len(documents) < (FEWEST_SAMPLED if samples else 1):
        raise InputError(
            f"The runs share only {len(documents)} documents of {corpus}. Score them in one job."
        )
    return documents


def _answers(result: Result, numbers: pl.DataFrame, run: int, store: Store) -> pl.DataFrame:
    """`numbers` has each shared question's `document`, and its `own` number in this result."""
    questions = stored_questions(store, result.evaluation_id)
    shared = numbers.join(questions, left_on="own", right_on="document")
    return shared.select("document", pl.col(_ANSWERS).name.suffix(f" {run}"))
