"""All of `results` in one file, so that a view of thousands need not open each one's own.

It is checked against the folder on every use, so it is never out of date, and may be deleted.
"""

import contextlib
import io
import time
import warnings

import polars as pl

from ray_eval.core.files import SETTLING_SECONDS
from ray_eval.stats.answers import questions_of
from ray_eval.stats.ranking import grouped_mistakes, grouped_sums
from ray_eval.store import checksums, layout
from ray_eval.store.files import StoreError
from ray_eval.store.formats import FORMAT_VERSION
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Row, Store, is_sample, is_task
from ray_eval.store.views import with_earlier_text

_RESULTS = layout.table("results")
_SUMS = {"group_nll": pl.List(pl.Float64()), "group_bytes": pl.List(pl.Float64())}
_STAMPED = {"file": pl.String(), "stamp": pl.String()}
_COLUMNS = SCHEMAS["results"] | _SUMS | _STAMPED


def indexed_results(store: Store) -> pl.DataFrame:
    """Returns them in the order of their listing, with the columns that the views need too."""
    stamps = _stamps(store)
    saved = _saved(store)
    current = pl.DataFrame({"file": stamps.keys(), "stamp": stamps.values()}, _STAMPED)
    kept = saved.join(current, list(_STAMPED), how="semi")
    unread = sorted(stamps.keys() - set(kept["file"]))
    rows = store.each(lambda name: _entry(store, name, stamps[name]), unread)
    index = kept.vstack(pl.DataFrame(list(filter(None, rows)), _COLUMNS)).sort("listed_at", "file")
    if unread or len(kept) < len(saved):
        content = io.BytesIO()
        index.write_parquet(content, metadata=checksums.BLANK)
        with contextlib.suppress(OSError):  # a reader may have no right to write
            store.locate(layout.RESULTS_INDEX).write(checksums.filled_in(content.getvalue()))
    return with_earlier_text(index.drop(list(_STAMPED)))


def _stamps(store: Store) -> dict[str, str | None]:
    """A file that changed just now could change again unseen, and so gets no stamp."""
    settled_before = (time.time() - SETTLING_SECONDS) * 1e9
    return {
        name: f"{FORMAT_VERSION} {size} {changed}" if changed < settled_before else None
        for name, (size, changed) in store.locate(_RESULTS).stamps().items()
        if name.endswith(".parquet")
    }


def _saved(store: Store) -> pl.DataFrame:
    empty = pl.DataFrame(schema=_COLUMNS)
    with contextlib.suppress(OSError, pl.exceptions.PolarsError):
        content = store.locate(layout.RESULTS_INDEX).read()
        if checksums.is_intact(content):
            return empty.vstack(pl.read_parquet(content))
    return empty


def _entry(store: Store, name: str, stamp: str | None) -> Row | None:
    file = layout.inside(_RESULTS, name)
    row = store.row_at(file)
    if row is None:
        if store.holds(file):
            told = f"{store.locate(file)} is damaged, and is left out. Run its job again."
            warnings.warn(told, stacklevel=1)
        return None
    with contextlib.suppress(StoreError):  # it is then ranked without ties
        row |= dict(zip(_SUMS, _grouped(store, row), strict=True))
    return row | {"file": name, "stamp": stamp}


def _grouped(store: Store, result: Row) -> list[list[float]]:
    key = result["evaluation_id"]
    if is_task(result):
        questions = questions_of(store.read_table("choices", key))
        drawn = store.read_table("samples", key)["weight"] if is_sample(result) else 1.0
        return grouped_mistakes(questions.with_columns(weight=drawn))
    if is_sample(result):
        return [one.to_list() for one in store.read_table("sample_groups", key, ["nll", "bytes"])]
    return grouped_sums(store.read_table("spans", key, ["document", "nll", "bytes"]))
