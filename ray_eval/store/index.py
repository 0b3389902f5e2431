"""All of `results` in one file, so that a view of thousands need not open each one's own.

It is checked against the folder on every use, so it is never out of date, and may be deleted.
"""

import contextlib
import io
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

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
_COLUMNS = SCHEMAS["results"] | _SUMS | {"file": pl.String(), "stamp": pl.String()}


def indexed_results(store: Store) -> pl.DataFrame:
    """With `group_nll`, `group_bytes` and `is_earlier_text`, in the order of their listing."""
    settled_before = (time.time() - SETTLING_SECONDS) * 1e9
    stamps = {
        name: f"{FORMAT_VERSION} {size} {changed}" if changed < settled_before else None
        for name, (size, changed) in store.locate(_RESULTS).stamps().items()
        if name.endswith(".parquet")
    }
    file, saved = store.locate(layout.RESULTS_INDEX), pl.DataFrame(schema=_COLUMNS)
    with contextlib.suppress(OSError, pl.exceptions.PolarsError):
        if checksums.is_intact(kept_before := file.read()):
            saved = saved.vstack(pl.read_parquet(kept_before))
    now = pl.DataFrame(
        [list(stamps), list(stamps.values())], {"file": str, "stamp": str}, orient="col"
    )
    kept = saved.join(now, ["file", "stamp"], how="semi")
    with ThreadPoolExecutor(2 if store.root.is_local else 32) as pool:
        fresh = sorted(stamps.keys() - set(kept["file"]))
        rows = filter(None, pool.map(lambda name: _entry(store, name, stamps[name]), fresh))
        index = kept.vstack(pl.DataFrame(list(rows), _COLUMNS)).sort("listed_at", "file")
    if fresh or len(kept) < len(saved):
        index.write_parquet(content := io.BytesIO(), metadata=checksums.BLANK)
        with contextlib.suppress(OSError):  # a reader may have no right to write
            file.write(checksums.filled_in(content.getvalue()))
    return with_earlier_text(index.drop("file", "stamp"))


def _entry(store: Store, name: str, stamp: str | None) -> Row | None:
    if (row := store.row_at(file := layout.inside(_RESULTS, name))) is None:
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
