"""Picks the previous and the best among a result's earlier ones, whose text may differ."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.pairable import shared_documents
from ray_eval.analysis.pairing import as_judged, side_by_side_in
from ray_eval.core.errors import InputError
from ray_eval.measures.turn_parts import is_part, part_losses
from ray_eval.store.identity import selection_of
from ray_eval.store.records import Result
from ray_eval.store.store import Store

MOST = 0.5
"""A result that has less of a new one's text, such as a trial, stands in for no other."""
_PAIRS_KEPT = 4096


class Scope(NamedTuple):
    """Names all the text, or one domain. The documents without a domain have the domain None."""

    is_overall: bool
    domain: str | None = None


OVERALL = Scope(is_overall=True)


class _Overlap(NamedTuple):
    share: float
    """How much of the result's text the reference's corpus has too."""
    loss_ratios: dict[Scope, float]
    """The reference's loss over the result's, on that text."""


class References:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._losses = functools.cache(self._read_losses)
        self._accuracies = functools.cache(self._read_accuracies)
        self._overlap = functools.lru_cache(_PAIRS_KEPT)(self._read_overlap)

    def scopes(self, result: Result) -> list[Scope]:
        domains = self._losses(result.evaluation_id)
        names = [*(domains if len(domains) > 1 else ()), *part_losses(result)]
        return [OVERALL, *(Scope(False, name) for name in names)]

    def share(self, reference: Result, result: Result) -> float:
        """Returns how much of the result's text the reference's corpus has too."""
        if reference.corpus_fingerprint == result.corpus_fingerprint:
            return 1
        return self._overlap(reference, result).share

    def sharing_most(self, before: Sequence[Result], result: Result) -> list[Result]:
        """Keeps those that have most of its text, or else any of it.

        The nearest stays whatever it has, unless it is a trial on another selection.
        """
        shares = self._shares(before, result)
        most = [other for other in before if shares[other.corpus_fingerprint] >= MOST]
        kept = most or self.sharing_any(before, result)
        alike = [other for other in before if selection_of(other) == selection_of(result)]
        nearest = alike[-1:] if kept else before[-1:]
        ids = {other.evaluation_id for other in (*kept, *nearest)}
        return [other for other in before if other.evaluation_id in ids]

    def sharing_any(self, before: Sequence[Result], result: Result) -> list[Result]:
        shares = self._shares(before, result)
        return [other for other in before if shares[other.corpus_fingerprint]]

    def best(self, before: Sequence[Result], scope: Scope, result: Result) -> list[Result]:
        """Finds the best in each domain, or decay in one would hide behind progress in others."""
        if is_part(scope.domain):  # only a gross rise counts, so a change of text matters little
            having = [one for one in before if scope.domain in part_losses(one)]
            return sorted(having, key=lambda one: self._loss(one, scope))[:1]
        finalists = self.best_of_each_text(before, scope)
        if len(set(map(_text_of, finalists))) < 2:
            return finalists
        # Losses on different text say nothing of each other, so each is held against the result.
        best = min(
            finalists, key=lambda one: self._overlap(one, result).loss_ratios.get(scope, math.inf)
        )
        if not result.is_task:
            return [best]
        return _distinct([best, max(finalists, key=lambda one: self._accuracy(one, scope))])

    def best_of_each_text(self, results: Sequence[Result], scope: Scope) -> list[Result]:
        by_text: dict[object, list[Result]] = {}
        for result in results:
            by_text.setdefault(_text_of(result), []).append(result)
        best = []
        for own in by_text.values():
            best.append(min(own, key=lambda one: self._loss(one, scope)))
            if own[0].is_task:  # its accuracy may decay while its loss improves
                best.append(max(reversed(own), key=lambda one: self._accuracy(one, scope)))
        return _distinct(best)

    def _shares(self, before: Sequence[Result], result: Result) -> dict[str, float]:
        last_by_text = {other.corpus_fingerprint: other for other in before}
        return {text: self.share(other, result) for text, other in last_by_text.items()}

    def _loss(self, result: Result, scope: Scope) -> float:
        if scope.is_overall:
            emitted = result.emitted.emitted_loss.value
            return emitted or _bits_per_byte(result.bpb.value, result.nll, result.bytes)
        losses = self._losses(result.evaluation_id) | part_losses(result)
        return losses.get(scope.domain, math.inf)

    def _accuracy(self, result: Result, scope: Scope) -> float:
        if scope.is_overall:
            return result.answers.acc.value or 0
        return self._accuracies(result.evaluation_id).get(scope.domain, 0)

    def _read_overlap(self, reference: Result, result: Result) -> _Overlap:
        try:
            shared = shared_documents(reference, result, self._store)
        except InputError:
            return _Overlap(0, {})
        documents = side_by_side_in("documents", reference, result, shared, self._store)
        documents = as_judged(documents, reference, result)
        weighted = pl.col("tokens", "nll", "reference_nll") * pl.col("weight")
        domains = documents.group_by("domain").agg(weighted.sum())
        ratios = {
            scope: float(rows["reference_nll"].sum()) / (float(rows["nll"].sum()) or 1)
            for scope, rows in by_scope(domains).items()
        }
        tokens = documents.select(pl.coalesce("emitted_tokens", "tokens").dot("weight")).item()
        return _Overlap(tokens * result.share_scored / result.scored_tokens, ratios)

    def _read_accuracies(self, evaluation_id: str) -> dict[str | None, float]:
        return dict(self._store.read_table("task_domains", evaluation_id, ["domain", "acc"]).rows())

    def _read_losses(self, evaluation_id: str) -> dict[str | None, float]:
        table = self._store.read_table("domains", evaluation_id)
        rows = table.select("domain", "emitted_loss", "bpb", "nll", "bytes").rows()
        return {domain: emitted or _bits_per_byte(*text) for domain, emitted, *text in rows}


def by_scope(rows: pl.DataFrame) -> dict[Scope, pl.DataFrame]:
    domains = {Scope(False, domain): own for (domain,), own in rows.group_by("domain")}
    return {OVERALL: rows} | domains


def _text_of(result: Result) -> tuple[str, bool]:
    """Earlier releases scored less of a chat, so their losses are not on the same text either."""
    return result.corpus_fingerprint, result.emitted.emitted_tokens is None


def _bits_per_byte(estimate: float | None, nll: float, size: int) -> float:
    """Prefers the estimate, since a sample's own sums favour whichever drew easier documents."""
    return estimate or nll / math.log(2) / (size or 1)


def _distinct(results: list[Result]) -> list[Result]:
    return list({result.evaluation_id: result for result in results}.values())
