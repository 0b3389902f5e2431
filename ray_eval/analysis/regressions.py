"""Compares each new result with those before it. See docs/fleets.md."""

import functools
import math
from collections.abc import Iterator
from datetime import datetime

import numpy as np
import polars as pl

from ray_eval.analysis.answers import paired_questions
from ray_eval.analysis.compare import paired_spans
from ray_eval.analysis.lineage import Lineage
from ray_eval.core.errors import InputError
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.changes import change, regressions
from ray_eval.store.files import StoreError
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Row, Store, is_task
from ray_eval.store.views import cut_of

_KEPT = ("evaluation_id", "model", "series", "step", "corpus", "protocol", "context", "stride")
_WHOLE = object()  # in place of a domain, which may be None


class Changes:
    """A pair is new until its changes are stored, so an interrupted night loses none."""

    def __init__(self, store: Store, lineage: Lineage) -> None:
        self._store, self._lineage = store, lineage
        self._loss_by_domain = functools.cache(self._read_domains)
        self._accuracy_by_domain = functools.cache(self._read_accuracies)
        self.warnings: list[str] = []
        self._met: dict[str, dict[str, datetime]] = {}
        """By result and reference, when the result was listed."""
        for pairs in store.each(self._read_pairs, sorted(store.keys("changes"))):
            for result, reference, listed_at in pairs:
                self._met.setdefault(result, {})[reference] = listed_at
        self._references = {key for met in self._met.values() for key in met}

    def find(self, results: list[tuple[Row, str | None]], min_change: float) -> list[Row]:
        """Of results that each come with the name of its baseline, if it has one."""
        rows: list[Row] = []
        for result, baseline in results:
            try:
                rows += list(self._compare(result, baseline))
            except StoreError as error:
                self.warnings.append(f"{result['model']} was not compared: {error}")
        # The step before is often the best so far too, and that is one comparison.
        distinct = {_pairing(row): row for row in rows}
        flags = dict(zip(distinct, regressions([*distinct.values()], min_change), strict=True))
        return [
            row | {"is_regression": flags[_pairing(row)], "min_change": min_change} for row in rows
        ]

    def keep(self, rows: list[Row], run_id: str) -> None:
        if rows:
            self._store.write_table("changes", run_id, [pl.DataFrame(rows, SCHEMAS["changes"])])

    def _compare(self, result: Row, baseline: str | None) -> Iterator[Row]:
        met = self._met.get(result["evaluation_id"], {})
        if self._lineage.replaced(result):  # going back to earlier weights is news again
            met = {key: listed for key, listed in met.items() if listed >= result["listed_at"]}
        known = {result["evaluation_id"], *met}
        earlier = [row for row in self._lineage.earlier(result) if not self._follows(row, result)]
        if met and {row["evaluation_id"] for row in earlier[-1:]} <= known:
            earlier = []  # unless the step before it has come late
        # A new baseline would otherwise raise an alarm for each step of the past.
        is_new = not met and result["evaluation_id"] not in self._references
        is_due = is_new or self._lineage.is_newest(result)
        pinned = self._pinned(baseline, result) if baseline and is_due else []
        unmet = {row["evaluation_id"]: row for row in (*earlier, *pinned)}
        if unmet.keys() <= known:
            return
        measured = functools.cache(lambda key: self._measure(unmet[key], result))
        domains = list(self._loss_by_domain(result["evaluation_id"]))
        for domain in [_WHOLE, *domains] if len(domains) > 1 else [_WHOLE]:
            references = {"previous": earlier[-1:], "best": self._best(earlier, domain)}
            for against, found in (references | {"baseline": pinned}).items():
                for reference in (row for row in found if row["evaluation_id"] not in known):
                    if figures := measured(reference["evaluation_id"]).get(domain):
                        yield _row(result, against, reference, domain) | figures

    def _follows(self, other: Row, result: Row) -> bool:
        """Without steps, an order once taken holds on a night when the later one is absent."""
        is_peer = result["step"] is None and other["model"] != result["model"]
        return is_peer and result["evaluation_id"] in self._met.get(other["evaluation_id"], {})

    def _pinned(self, baseline: str, result: Row) -> list[Row]:
        if found := self._lineage.named(baseline, result):
            return [found]
        self.warnings.append(
            f"The baseline {baseline} has no result on {result['corpus']} under {cut_of(result)}, "
            "so nothing was compared with it there. Score it with these settings."
        )
        return []

    def _best(self, rows: list[Row], domain: object) -> list[Row]:
        """Domain by domain, or decay in one would hide behind progress in the others."""

        def loss(row: Row) -> float:
            if domain is _WHOLE:
                return _per_byte(row)
            return self._loss_by_domain(row["evaluation_id"]).get(domain, np.inf)

        def accuracy(row: Row) -> float:
            by_domain = self._accuracy_by_domain(row["evaluation_id"])
            return float(row["acc"] if domain is _WHOLE else by_domain.get(domain, 0))

        # A task's accuracy may decay while its loss improves.
        best = sorted(rows, key=loss)[:1] + sorted(filter(is_task, rows), key=accuracy)[-1:]
        return list({row["evaluation_id"]: row for row in best}.values())

    def _read_accuracies(self, evaluation_id: str) -> dict[object, float]:
        return dict(self._store.read_table("task_domains", evaluation_id, ["domain", "acc"]).rows())

    def _read_domains(self, evaluation_id: str) -> dict[object, float]:
        rows = self._store.read_table("domains", evaluation_id, ["domain", "nll", "bytes", "bpb"])
        return {row["domain"]: _per_byte(row) for row in rows.iter_rows(named=True)}

    def _read_pairs(self, run_id: str) -> list[tuple[str, str, datetime]]:
        columns = ["evaluation_id", "reference_id", "listed_at"]
        try:
            return self._store.read_table("changes", run_id, columns).unique().rows()
        except StoreError:
            self.warnings.append(
                f"changes/{run_id} is damaged, so regressions may recur. Delete it."
            )
            return []

    def _measure(self, reference: Row, result: Row) -> dict[object, Row]:
        try:
            spans, documents, _, share = paired_spans(reference, result, self._store)
        except InputError as error:
            self.warnings.append(str(error))
            return {}
        parts: dict[object, pl.DataFrame] = {_WHOLE: spans}
        parts |= {domain: rows for (domain,), rows in spans.group_by("domain")}
        found = {domain: change(rows) | {"share_scored": share} for domain, rows in parts.items()}
        if is_task(result):
            ids = reference["evaluation_id"], result["evaluation_id"]
            both = paired_questions(*ids, documents, self._store)
            for (domain,), rows in ((_WHOLE,), both), *both.group_by("domain"):
                found[domain] |= paired_answers(rows)
        return found


def _per_byte(row: Row) -> float:
    """A sample's own sums would favour whichever drew the easier documents."""
    return float(row["bpb"] or row["nll"] / math.log(2) / (row["bytes"] or 1))


def _row(result: Row, against: str, reference: Row, domain: object) -> Row:
    return {name: result[name] for name in (*_KEPT, "listed_at")} | {
        "against": against,
        "reference": reference["model"],
        "reference_id": reference["evaluation_id"],
        "is_overall": domain is _WHOLE,
        "domain": None if domain is _WHOLE else domain,
    }


def _pairing(row: Row) -> tuple[object, ...]:
    return row["evaluation_id"], row["reference_id"], row["is_overall"], row["domain"]
