"""The results that the page shows, picked so that it stays short however large the store is."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

from ray_eval.analysis.tables import Tables
from ray_eval.report.page.parts import short
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row, Store
from ray_eval.store.views import cut_of, marked

MOST_BOARDS = 12
MOST_MODELS = 200
_FEW_MODELS = 15


@dataclass(frozen=True)
class Board:
    title: str
    rows: list[Row]
    """Of `results`, with `rank` and `is_tied`. The best comes first."""
    left_out: int


class Selection:
    def __init__(self, store: Store) -> None:
        self.store, self.tables = store, Tables(store)
        self.rows = functools.cache(store.rows)
        self._latest = views.latest(every := indexed_results(store))
        self.earlier = every.filter("is_earlier_text")["evaluation_id"].to_list()
        """The ids of the results on a corpus's earlier text."""
        self.latest = self._latest.drop("group_nll", "group_bytes").to_dicts()
        tokenizers = dict.fromkeys(row["tokenizer_fingerprint"] for row in self.latest)
        self.tokenizers = {fingerprint: f"T{n}" for n, fingerprint in enumerate(tokenizers, 1)}

    @functools.cached_property
    def newest(self) -> pl.DataFrame:
        """The last step of each series, and every model that is in none."""
        last = pl.col("step").max().over("series", "corpus", *views.CUT)
        is_alone = pl.col("series").is_null() | pl.col("step").is_null()
        return self._latest.filter(is_alone | (pl.col("step") == last))

    @functools.cached_property
    def boards(self) -> list[Board]:
        """The fullest first. One model's further protocols are left to the section on those."""
        shown = self._latest if self._latest["model"].n_unique() <= _FEW_MODELS else self.newest
        whole = {(row["evaluation_id"], row["model"], row["corpus"]): row for row in self.latest}
        boards, seen = [], set()
        ranked = grouped(views.leaderboard(shown).to_dicts(), lambda row: row["board"])
        for rows in sorted(ranked, key=len, reverse=True):
            first = rows[0]
            if len(rows) > 1 or (first["model"], first["corpus"]) not in seen:
                seen |= {(row["model"], row["corpus"]) for row in rows}
                full = [whole[r["evaluation_id"], r["model"], r["corpus"]] | r for r in rows]
                title = f"{short(first['corpus'])} · {cut_of(full[0])}"
                title += " · earlier text" * first["is_earlier_text"]
                boards.append(Board(title, full[:MOST_MODELS], max(len(full) - MOST_MODELS, 0)))
        return boards


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def title_of(row: Row) -> str:
    return f"{marked(short(row['model']), row)} · {short(row['corpus'])} · {cut_of(row)}"
