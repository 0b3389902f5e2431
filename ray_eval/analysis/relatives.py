"""Which whole results serve a sample as control variates. See docs/sampling.md."""

from collections.abc import Iterator

import polars as pl

from ray_eval.store.store import Row
from ray_eval.store.views import CUT

MOST_CONTROLS = 3
_READ = ("evaluation_id", "model", "series", "step", "flops_per_token", *CUT)
_TEXT = ("corpus_fingerprint", "corpus")


class Relatives:
    def __init__(self, stored: pl.DataFrame) -> None:
        has_each_document = pl.col("join").is_in(["none", "eos"]) & pl.col("max_windows").is_null()
        whole = stored.filter(has_each_document, pl.col("withdrawn").is_null(), share_scored=1)
        self._by_text: dict[tuple[str, str], list[Row]] = {}
        for row in whole.select(*_READ, *_TEXT).reverse().iter_rows(named=True):
            for name in _TEXT:
                self._by_text.setdefault((name, row[name]), []).append(row)

    def of(self, sample: Row, named: list[str | None]) -> tuple[str, ...]:
        """The ids, the likeliest first. `named` has the names or ids that the job relates it to."""
        same, earlier = (self._by_text.get((name, sample[name]), []) for name in _TEXT)
        rows = sorted(same or earlier, key=lambda row: [row[n] != sample[n] for n in CUT])
        keys = dict.fromkeys(row["evaluation_id"] for row in _related(sample, named, rows) if row)
        # Any two language models agree well on which documents are hard.
        rows.sort(key=lambda row: row["flops_per_token"] != sample["flops_per_token"])
        return tuple(keys)[:MOST_CONTROLS] or tuple(row["evaluation_id"] for row in rows[:1])


def _related(sample: Row, named: list[str | None], rows: list[Row]) -> Iterator[Row | None]:
    def called(name: str | None) -> Row | None:
        return next((row for row in rows if name in (row["model"], row["evaluation_id"])), None)

    yield called(sample["sample_of"])
    series = (row for row in rows if row["series"] and row["series"] == sample["series"])
    yield min(series, key=lambda row: abs((row["step"] or 0) - (sample["step"] or 0)), default=None)
    yield from map(called, [*named, sample["model"]])
