"""Holds each new result against those before it. See docs/fleets.md."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from ray_eval.comparing import paired_spans
from ray_eval.errors import InputError
from ray_eval.fingerprints import digest
from ray_eval.stats.changes import SUMS, change, regressions
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Row, Store, StoreError
from ray_eval.store.views import CUT

_ALIKE = ("corpus_fingerprint", *CUT)
_KEPT = ("evaluation_id", "model", "series", "step", "corpus", "protocol", "context", "stride")
_WHOLE = object()  # in place of a domain, which may be None


class Changes:
    """A result is new until its changes are stored, so an interrupted night loses none."""

    def __init__(self, store: Store, stored: pl.DataFrame, note: Callable[[str], None]) -> None:
        self._store, self._note = store, note
        self._by_name: dict[tuple[object, ...], list[Row]] = {}
        self._by_series: dict[tuple[object, ...], list[Row]] = {}
        wanted = {*_KEPT, *_ALIKE, "dtype", "bpb", "bytes", "tokens_left_out", "listed_at"}
        for row in stored.select(*wanted).iter_rows(named=True):
            self._by_series.setdefault(_series_of(row), []).append(row)
            for name in row["model"], row["evaluation_id"]:
                self._by_name.setdefault((name, *_text_of(row)), []).append(row)
        self._bpb_by_domain = functools.cache(self._read_domains)

    def find(self, results: list[tuple[Row, str | None]], min_change: float) -> list[Row]:
        """Of results that each come with the name of its baseline, if it has one."""
        done = set(self._store.keys("changes"))
        rows: list[Row] = []
        for result, baseline in (one for one in results if _key(one[0]) not in done):
            try:
                rows += list(self._compare(result, baseline))
            except StoreError as error:
                self._note(f"Warning: {result['model']} was not compared: {error}")
        # The step before is often the best so far too, and that is one comparison.
        distinct = {_pairing(row): row for row in rows}
        flags = dict(zip(distinct, regressions([*distinct.values()], min_change), strict=True))
        return [row | {"is_regression": flags[_pairing(row)]} for row in rows]

    def keep(self, rows: list[Row], run_id: str) -> None:
        table = pl.DataFrame([row | {"run_id": run_id} for row in rows], SCHEMAS["changes"])
        for (key,), own in table.group_by("change_id"):
            self._store.write_table("changes", str(key), [own])

    def _compare(self, result: Row, baseline: str | None) -> Iterator[Row]:
        earlier = sorted(self._earlier(result), key=lambda row: row["step"] or 0)
        pinned = self._by_name.get((baseline, *_text_of(result)), [])[-1:]
        if baseline and not pinned:
            self._note(
                f"Warning: the baseline {baseline} has no like result on {result['corpus']}."
            )
        if not (earlier or pinned):
            return
        measured = functools.cache(lambda key: self._measure(known[key], result))
        known = {row["evaluation_id"]: row for row in (*earlier, *pinned)}
        domains = list(self._bpb_by_domain(result["evaluation_id"]))
        for domain in [_WHOLE, *domains] if len(domains) > 1 else [_WHOLE]:
            references = {"previous": earlier[-1:], "best": self._best(earlier, domain)}
            for against, found in (references | {"baseline": pinned}).items():
                for reference in (
                    r for r in found if r["evaluation_id"] != result["evaluation_id"]
                ):
                    if figures := measured(reference["evaluation_id"]).get(domain):
                        yield _row(result, against, reference, domain) | figures

    def _earlier(self, result: Row) -> list[Row]:
        """An earlier step, or what the same step or name stood for before."""
        place = result["step"] or 0, result["listed_at"]
        return [
            row
            for row in self._by_series.get(_series_of(result), [])
            if (row["step"] or 0, row["listed_at"]) < place
            and ((row["step"] or 0) < place[0] or row["model"] == result["model"])
        ]

    def _best(self, rows: list[Row], domain: object) -> list[Row]:
        """Domain by domain, or decay in one would hide behind progress in the others."""

        def bpb(row: Row) -> float:
            if domain is _WHOLE:
                return float(row["bpb"] or 0)
            return self._bpb_by_domain(row["evaluation_id"]).get(domain, np.inf)

        return sorted(rows, key=bpb)[:1]

    def _read_domains(self, evaluation_id: str) -> dict[object, float]:
        rows = self._store.read_table("domains", evaluation_id, ["domain", "bpb"])
        return dict(rows.fill_null(0).iter_rows())

    def _measure(self, reference: Row, result: Row) -> dict[object, Row]:
        try:
            spans = paired_spans(reference, result, self._store).spans
        except InputError as error:
            self._note(f"Warning: {error}")
            return {}
        parts: dict[object, pl.DataFrame] = {_WHOLE: spans}
        parts |= {domain: rows for (domain,), rows in spans.group_by("domain")}
        return {
            domain: change({name: rows[name].to_numpy() for name in ("document", *SUMS)})
            for domain, rows in parts.items()
        }


def _row(result: Row, against: str, reference: Row, domain: object) -> Row:
    return {name: result[name] for name in _KEPT} | {
        "change_id": _key(result),
        "against": against,
        "reference": reference["model"],
        "reference_id": reference["evaluation_id"],
        "is_overall": domain is _WHOLE,
        "domain": None if domain is _WHOLE else domain,
    }


def _key(result: Row) -> str:
    names = result["model"], result["corpus"], result["listed_at"].isoformat()
    return digest([result["evaluation_id"], *names])[:16]


def _pairing(row: Row) -> tuple[object, ...]:
    return row["evaluation_id"], row["reference_id"], row["is_overall"], row["domain"]


def _text_of(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in _ALIKE)


def _series_of(row: Row) -> tuple[object, ...]:
    return row["series"] or row["model"], row["dtype"], *_text_of(row)
