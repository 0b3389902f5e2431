"""A look at an evaluation: the documents that it draws, and what the store holds of them.

Its functions run in tasks, since they hold a row for each document.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.errors import EvaluationError
from ray_eval.measures.base import Committed
from ray_eval.measures.choices import tables_of
from ray_eval.measures.samples import Drawn
from ray_eval.stats.answers import questions_of
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import Design, places_of
from ray_eval.stats.stopping import next_look, next_look_at_answers
from ray_eval.steps.assignment import Assignment
from ray_eval.steps.evaluation import Sampling
from ray_eval.steps.reduce import TOKENS_PER_READ, write_tables
from ray_eval.steps.subsets import inventory
from ray_eval.store.files import StoreError
from ray_eval.store.store import Row, is_task
from ray_eval.store.sums import LostSums

_NAMES = ("document", "document_id", "domain", "document_words", "document_tokens")
_SUMMED_TOKENS_PER_READ = 2**28  # which take a row for each span alone
_ROWS_TOKENS = 2**20
_MOST_LOSSES = 3


@dataclass(frozen=True)
class Look:
    assignment: Assignment
    """For the whole corpus."""
    record: Row
    sampling: Sampling | None
    controls: tuple[str, ...] = ()
    """The ids of whole results of related models."""
    is_afresh: bool = False
    """Whether only what was scored for this very result counts."""
    rates: Floats | None = None
    """None at the first look."""
    losses: int = 0
    """How often its sums were found damaged."""

    def again(self) -> "Look":
        if self.losses >= _MOST_LOSSES:
            raise EvaluationError(
                f"The sums of {self.record['model']} keep being lost or damaged. Check the store."
            )
        return replace(self, losses=self.losses + 1)


class Seen:
    """What a look finds."""

    def __init__(self, look: Look) -> None:
        self._look, self._assignment = look, (assignment := look.assignment)
        self._store, self._sums = assignment.shards.store, assignment.sums[-1]
        every = inventory(self._store, assignment.corpus, assignment.windowing)
        self._full_share = every["is_full"].mean()
        self.documents = every.filter(pl.col("tokens") > 0)
        self._domains = np.unique_inverse(self.documents["domain"].rank("dense").fill_null(0))[1]
        self.rates, self._chances = np.ones(1), np.ones(len(self.documents))
        self._is_drawn = self._chances > 0
        if look.sampling and len(self.documents):
            design = Design(
                places_of(self.documents["text_hash"].to_numpy(), look.sampling.seed),
                self.documents["bytes"].to_numpy(),
                self._domains,
                look.sampling.is_by_domain,
                np.isnan(self._control_columns().sum(1)),
            )
            self.rates = design.first_look() if look.rates is None else look.rates
            self._chances, self._is_drawn = design.chances(self.rates), design.drawn(self.rates)
        self.drawn = self.documents.filter(self._is_drawn)
        own = assignment.own_sets if look.is_afresh else ""
        sets = [name for name in self._sums.sets() if name.startswith(own)]
        self._held = self._sums.find(self.drawn["tokens_hash"], sets)

    @property
    def is_whole(self) -> bool:
        return bool(self._is_drawn.all())

    @property
    def domain_names(self) -> list[str | None]:
        """In the order of their numbers."""
        return self.documents["domain"].unique().sort().to_list()

    @cached_property
    def lacking(self) -> pl.DataFrame:
        return self.drawn.join(self._held, "tokens_hash", "anti", maintain_order="left")

    def to_score(self) -> pl.DataFrame:
        """A round that was begun is kept to, or its shards would be lost."""
        lacking, folder = self.lacking["document"], self._assignment.shards
        if len(lacking) and (noted := folder.round()) is not None:
            begun = pl.DataFrame(noted)["document"].implode()
            if lacking.is_in(begun).all():
                lacking = begun.explode()
        chosen = self.documents.filter(pl.col("document").is_in(lacking.implode()))
        return chosen.select("document", "part", "tokens", "document_tokens", "tokens_fed")

    @cached_property
    def losses(self) -> Sample:
        held = self.drawn.join(self._held, "tokens_hash", maintain_order="left")
        columns, tokens = self._control_columns(), self.documents["tokens"].to_numpy()[:, None]
        is_known = ~np.isnan(columns)
        usual = np.nansum(columns, 0) / (tokens * is_known).sum(0)
        nll = np.zeros(len(self.documents))
        nll[self._is_drawn] = held["nll"]
        controls = np.where(is_known, columns, usual * tokens)
        return Sample(nll, self._is_drawn, self._chances, tokens[:, 0], self._domains, controls)

    def further(self) -> Floats | None:
        """The next look's rates, unless this one is as precise as was asked."""
        if self.is_whole or not (sampling := self._look.sampling):
            return None
        wanted = sampling.precision, sampling.precision_per_domain
        if not is_task(self._look.record):
            return next_look(self.rates, self.losses, *wanted)
        wrong = np.zeros(len(self.documents))
        wrong[self._is_drawn] = 1 - questions_of(tables_of(self.shards)[0])["acc"]
        return next_look_at_answers(self.rates, replace(self.losses, nll=wrong), *wanted)

    @cached_property
    def shards(self) -> Committed:
        """The drawn documents' sums, as if they had just been scored in the corpus's order."""
        corpus, drawn = self._assignment.corpus, None
        if not self.is_whole:
            drawn = Drawn(self.documents, self.losses)
        is_too_lossy = corpus.is_too_lossy(self._assignment.windowing)
        return Committed(self._store, corpus, is_too_lossy, self._read, drawn)

    def finish(self) -> None:
        assignment, used = self._assignment, self._held["set"].unique().to_list()
        unselected = assignment.corpus.skipped()["documents_unselected"]
        columns = self.drawn.select("windows", "tokens_fed").sum().row(0, named=True) | {
            "full_context_share": self._full_share,
            "documents_unselected": unselected + len(self.documents) - len(self.drawn),
            "control_ids": None if self.is_whole else list(self._controls),
        }
        self._sums.mark(used, assignment.evaluation_id)
        if self._look.is_afresh:
            self._sums.release(assignment.evaluation_id, but=used)
        for plain in assignment.sums[:-1]:
            held = plain.find(self.drawn["tokens_hash"], plain.sets())
            plain.mark(held["set"].unique(), assignment.evaluation_id)
        write_tables(assignment, self._look.record | columns, self.shards)
        assignment.shards.clear_up()

    @cached_property
    def _controls(self) -> dict[str, Floats]:
        found = {}
        for key in self._look.controls:
            with contextlib.suppress(StoreError):  # it would only have saved tokens
                if (losses := self._losses_of(key)) is not None:
                    found[key] = losses
        return found

    def _control_columns(self) -> Floats:
        """NaN for a document that a control lacks."""
        return np.reshape(list(self._controls.values()), (-1, len(self.documents))).T

    def _losses_of(self, key: str) -> Floats | None:
        """On an earlier text, documents are told by id and size. A slip costs precision alone."""
        text = (self._store.result(key) or {}).get("corpus_fingerprint")
        is_same = text == self._look.record["corpus_fingerprint"]
        by = ["document"] if is_same else ["document_id", "bytes"]
        theirs = self._store.read_table("documents", key, [*by, "nll"]).unique(by, keep="first")
        losses = self.documents.join(theirs, by, "left", maintain_order="left")["nll"]
        return None if losses.null_count() > len(losses) / 2 else losses.to_numpy()

    def _read(self) -> Iterator[list[pa.Table]]:
        held = self._held.drop("nll").rename({"document": "held_as"})
        wanted = self.drawn.join(held, "tokens_hash", maintain_order="left")
        read = functools.lru_cache(2)(self._sums.read)
        size = _SUMMED_TOKENS_PER_READ if self._sums.columns else TOKENS_PER_READ
        for some in _by_tokens(wanted, size):
            number = pl.int_ranges("first_file", pl.col("last_file") + 1)
            files = some.select("set", *_NAMES, "held_as", file=number).explode("file")
            found = [
                read(name, file)
                .rename({"document": "held_as"})
                .drop(*_NAMES, strict=False)
                .join(own.drop("set", "file"), "held_as", maintain_order="left")
                for (name, file), own in sorted(
                    files.partition_by("set", "file", as_dict=True).items()
                )
            ]
            rows = pl.concat(found, how="diagonal_relaxed").sort("document", maintain_order=True)
            yield [part.to_arrow() for part in _by_tokens(rows, _ROWS_TOKENS)]


Rule = Callable[[Seen], Floats | None]
"""Gives the next look's rates, or None to stop."""


def to_score(look: Look) -> pl.DataFrame:
    return Seen(look).to_score()


def share_held(look: Look) -> float | None:
    """Of the tokens that it draws, if there are any."""
    seen = Seen(look)
    drawn, lacking = (int(rows["tokens"].sum()) for rows in (seen.drawn, seen.lacking))
    return 1 - lacking / drawn if drawn else None


def examine(rule: Rule, look: Look) -> Look | None:
    """Writes the result if this look is the last. Otherwise it gives the next."""
    with contextlib.suppress(LostSums):
        if (seen := Seen(look)).lacking.is_empty():
            if (rates := rule(seen)) is not None:
                return replace(look, rates=rates)
            seen.finish()
            return None
    return look.again()


def _by_tokens(rows: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
    tokens = rows["tokens"].to_numpy()
    starts = np.unique((np.cumsum(tokens) - tokens) // size, return_index=True)[1].tolist()
    return (rows[start:stop] for start, stop in itertools.pairwise([*starts, len(rows)]))
