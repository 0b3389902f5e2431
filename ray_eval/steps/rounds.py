"""One round of a target: the documents that it draws, and what the store holds of them.

Its functions run in tasks, since they hold a row for each document.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.errors import EvaluationError
from ray_eval.measures.base import Committed
from ray_eval.measures.samples import Drawn
from ray_eval.spec.windows import TASK
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import Design, grown, random_keys
from ray_eval.steps.assignment import Assignment, why_not_by_document
from ray_eval.steps.evaluation import Sampling
from ray_eval.steps.reduce import TOKENS_PER_READ, write_tables
from ray_eval.stopping.base import Evidence
from ray_eval.store.columns import Row
from ray_eval.store.corpora import inventory
from ray_eval.store.files import StoreError
from ray_eval.store.sums import LostSums

Documents = pl.DataFrame | None
"""Rows of a corpus's inventory. None stands for all of them, and needs no inventory."""

Rates = dict[str | None, float]
"""Sampling rates, by domain."""

DOCUMENT_COLUMNS = ("document", "part", "tokens", "document_tokens", "tokens_fed")

_NAMES = ("document", "document_id", "domain", "document_words", "document_tokens", "text_hash")
_SUMMED_TOKENS_PER_READ = 2**28  # which take a row for each span alone
_ROWS_TOKENS = 2**20
_LEAST_REUSED = 0.001  # of the tokens
_MOST_RETRIES = 3


@dataclass(frozen=True)
class Round:
    assignment: Assignment
    """For the whole corpus."""
    record: Row
    sampling: Sampling | None
    controls: tuple[str, ...]
    is_afresh: bool
    """Whether only what was scored for this very result counts."""
    rates: Floats | None = None
    """Each domain's sampling rate, or None for those of a first round."""
    least_rates: Rates | None = None
    """What regression checks ask of its first round, if it has any to serve."""
    is_needed_further: bool = False
    """Whether a candidate goes on, so that this reference must too."""
    retries: int = 0
    """How often its sums were found damaged."""

    def may_skip_documents(self) -> bool:
        """Says whether it may need only some documents. It is cheap, as most jobs need all."""
        assignment = self.assignment
        if self.sampling:
            return True
        if self.is_afresh or why_not_by_document(assignment.windowing, assignment.measures):
            return False
        # A pass over the whole corpus that was begun would lose its shards.
        return bool(assignment.sums[-1].sets()) and not assignment.shards.exists()


def missing_documents(round_: Round) -> Documents:
    """Returns the documents that the round draws and the store has no sums of."""
    drawn = _DrawnDocuments(round_)
    missing = drawn.missing
    if is_nearly_all(missing, drawn.corpus):
        return None
    # A pass that was begun is kept to, or its shards would be lost.
    begun = round_.assignment.shards.noted_documents()
    if len(missing) and begun is not None and missing["document"].is_in(begun.implode()).all():
        missing = drawn.corpus.filter(pl.col("document").is_in(begun.implode()))
    return missing.select(DOCUMENT_COLUMNS)


def is_nearly_all(documents: pl.DataFrame, corpus: pl.DataFrame) -> bool:
    """Says whether leaving out the others would save less than a copy of these costs."""
    return int(documents["tokens"].sum()) >= (1 - _LEAST_REUSED) * int(corpus["tokens"].sum())


def next_round(round_: Round) -> Round | None:
    """Returns the round to follow, or else writes the result."""
    with contextlib.suppress(LostSums):
        drawn = _DrawnDocuments(round_)
        if drawn.missing.is_empty():
            rates = drawn.next_rates()
            if rates is not None:
                return replace(round_, rates=rates)
            drawn.write_result()
            return None
    if round_.retries >= _MOST_RETRIES:
        raise EvaluationError("its sums keep being lost or damaged. Check the store.")
    return replace(round_, retries=round_.retries + 1)


class _DrawnDocuments:
    def __init__(self, round_: Round) -> None:
        assignment = round_.assignment
        self._round = round_
        self._assignment = assignment
        self._store = assignment.store
        self._sums = assignment.sums[-1]

        every = inventory(self._store, assignment.corpus, assignment.windowing)
        self._full_share = every["is_full"].mean()
        self.corpus = every.filter(pl.col("tokens") > 0)
        self._domains = np.unique_inverse(self.corpus["domain"].rank("dense").fill_null(0))[1]
        self._rates = np.ones(1)
        self._probabilities = np.ones(len(self.corpus))
        self._is_drawn = np.ones(len(self.corpus), bool)
        if round_.sampling and len(self.corpus):
            self._draw(round_.sampling)
        self._drawn = self.corpus.filter(self._is_drawn)

        prefix = assignment.own_sets if round_.is_afresh else ""
        sets = [name for name in self._sums.sets() if name.startswith(prefix)]
        self._held = self._sums.find(self._drawn["tokens_hash"], sets)
        self.missing = self._drawn.join(self._held, "tokens_hash", "anti", maintain_order="left")

    def next_rates(self) -> Floats | None:
        """Asks the stopping rules. Returns None if they are all met."""
        sampling = self._round.sampling
        if not sampling or self._is_drawn.all():
            return None
        if self._round.is_needed_further:
            return grown(self._rates, 2)
        is_task = self._assignment.windowing.protocol == TASK
        evidence = Evidence(self._rates, self._losses, self._shards, self._domain_names, is_task)
        for rule in sampling.rules:
            rates = rule.next_rates(evidence)
            if rates is not None:
                # All of a gate's samples grow alike, so that they share their reference's states.
                return grown(self._rates, 2) if sampling.gate else rates
        return None

    def write_result(self) -> None:
        assignment = self._assignment
        used = self._held["set"].unique().to_list()
        self._sums.mark(used, assignment.evaluation_id)
        if self._round.is_afresh:
            self._sums.release(assignment.evaluation_id, but=used)
        for plain in assignment.sums[:-1]:
            held = plain.find(self._drawn["tokens_hash"], plain.sets())
            plain.mark(held["set"].unique(), assignment.evaluation_id)

        unselected = assignment.corpus.skipped()["documents_unselected"]
        columns = {
            "windows": self._drawn["windows"].sum(),
            "tokens_fed": self._drawn["tokens_fed"].sum(),
            "full_context_share": self._full_share,
            "documents_unselected": unselected + len(self.corpus) - len(self._drawn),
            "control_ids": None if self._is_drawn.all() else list(self._controls),
        }
        write_tables(assignment, self._round.record | columns, self._shards)
        assignment.shards.clear_up()

    def _draw(self, sampling: Sampling) -> None:
        design = Design(
            keys=random_keys(self.corpus["text_hash"].to_numpy(), sampling.seed),
            sizes=self.corpus["bytes"].to_numpy(),
            domains=self._domains,
            is_by_domain=sampling.is_by_domain,
            is_new=np.isnan(self._control_columns().sum(1)),
        )
        self._rates = self._first_rates(design) if self._round.rates is None else self._round.rates
        self._probabilities = design.probabilities(self._rates)
        self._is_drawn = design.drawn(self._rates)

    def _first_rates(self, design: Design) -> Floats:
        least = self._round.least_rates
        if least is None:
            return design.first_rates()
        # Each domain is checked, and harm to a few of its documents must not go unseen.
        by_domain = replace(design, is_by_domain=True).first_rates()
        asked = np.array([least.get(domain, 0) for domain in self._domain_names])
        return grown(np.max([design.first_rates(), by_domain, asked], 0), 1)

    @cached_property
    def _domain_names(self) -> list[str | None]:
        return self.corpus["domain"].unique().sort().to_list()

    @cached_property
    def _losses(self) -> Sample:
        tokens = self.corpus["tokens"].to_numpy()
        nll = np.zeros(len(tokens))
        held = self._drawn.join(self._held, "tokens_hash", maintain_order="left")
        nll[self._is_drawn] = held["nll"]
        # A document that a control variate lacks gets that control's mean loss per token.
        controls = self._control_columns()
        is_known = ~np.isnan(controls)
        per_token = np.nansum(controls, 0) / (tokens[:, None] * is_known).sum(0)
        controls = np.where(is_known, controls, per_token * tokens[:, None])
        return Sample(nll, self._is_drawn, self._probabilities, tokens, self._domains, controls)

    @cached_property
    def _shards(self) -> Committed:
        """The drawn documents' sums, as if they had just been scored in the corpus's order."""
        corpus = self._assignment.corpus
        drawn = None if self._is_drawn.all() else Drawn(self.corpus, self._losses)
        is_too_lossy = corpus.is_too_lossy(self._assignment.windowing)
        return Committed(
            self._store, corpus, is_too_lossy, self._read, drawn, self._assignment.grader
        )

    @cached_property
    def _controls(self) -> dict[str, Floats]:
        found = {}
        for key in self._round.controls:
            with contextlib.suppress(StoreError):  # it would only have saved tokens
                losses = self._losses_of(key)
                if losses.null_count() <= len(losses) / 2:
                    found[key] = losses.to_numpy()
        return found

    def _control_columns(self) -> Floats:
        """Returns a column for each control variate, with NaN for a document that it lacks."""
        return np.reshape(list(self._controls.values()), (-1, len(self.corpus))).T

    def _losses_of(self, key: str) -> pl.Series:
        """Returns a control's loss on each document. A wrong match would cost precision alone."""
        control = self._store.result(key)
        is_same_text = (
            control and control.corpus_fingerprint == self._round.record["corpus_fingerprint"]
        )
        by = ["document"] if is_same_text else ["document_id", "bytes"]
        stored = self._store.read_table("documents", key, [*by, "nll"]).unique(by, keep="first")
        return self.corpus.join(stored, by, "left", maintain_order="left")["nll"]

    def _read(self) -> Iterator[list[pa.Table]]:
        held = self._held.drop("nll").rename({"document": "held_as"})
        wanted = self._drawn.join(held, "tokens_hash", maintain_order="left")
        read = functools.lru_cache(2)(self._sums.read)
        size = _SUMMED_TOKENS_PER_READ if self._sums.columns else TOKENS_PER_READ
        for group in _split_by_tokens(wanted, size):
            numbers = pl.int_ranges("first_file", pl.col("last_file") + 1)
            files = group.select("set", *_NAMES, "held_as", file=numbers).explode("file")
            by_file = files.partition_by("set", "file", as_dict=True, include_key=False)
            found = []
            for (name, file), documents in sorted(by_file.items()):
                # The documents take the numbers and names that they have in this corpus.
                kept = read(name, file).rename({"document": "held_as"}).drop(*_NAMES, strict=False)
                found.append(kept.join(documents, "held_as", maintain_order="left"))
            rows = pl.concat(found, how="diagonal_relaxed").sort("document", maintain_order=True)
            yield [part.to_arrow() for part in _split_by_tokens(rows, _ROWS_TOKENS)]


def _split_by_tokens(rows: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
    tokens = rows["tokens"].to_numpy()
    starts = np.unique((np.cumsum(tokens) - tokens) // size, return_index=True)[1].tolist()
    for start, stop in itertools.pairwise([*starts, len(rows)]):
        yield rows[start:stop]
