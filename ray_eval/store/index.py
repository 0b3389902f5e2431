"""All of `results` in one file, so that a view of thousands need not open each one's own.

It is checked against the folder on every use, so it is never out of date, and may be deleted.
"""

import contextlib
import io
import time
import uuid
import warnings

import polars as pl

from ray_eval.core.files import SETTLING_SECONDS
from ray_eval.stats.ranking import grouped_mistakes, grouped_sums
from ray_eval.store import checksums, layout
from ray_eval.store.columns import Row
from ray_eval.store.files import StoreError
from ray_eval.store.formats import FORMAT_VERSION, Fix, why_outdated
from ray_eval.store.questions import stored_questions
from ray_eval.store.records import Result
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store
from ray_eval.store.views import with_earlier_text

_RESULTS = layout.table("results")
# Of a task, these hold its mistakes, its questions, and its mistakes by `acc_norm`.
_SUMS = dict.fromkeys(["group_nll", "group_bytes", "group_norm"], pl.List(pl.Float64()))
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


def with_results(index: pl.DataFrame, results: list[Result], store: Store) -> pl.DataFrame:
    """Adds the newest results to some rows of the index."""
    rows = [result.to_row() | _grouped_sums(store, result) for result in results]
    added = pl.DataFrame(rows, SCHEMAS["results"] | _SUMS)
    return with_earlier_text(pl.concat([index.select(added.columns), added]))


def outdate(store: Store, fixes: list[Fix], spared: list[str]) -> None:
    """Labels the stored results that these fixes could have changed, but for the spared ids."""
    if not fixes:
        return
    earlier = (pl.col("format") < FORMAT_VERSION) & ~pl.col("evaluation_id").is_in(spared)
    unlabelled = indexed_results(store).filter(earlier, pl.col("outdated").is_null())
    labelled = unlabelled.with_columns(why_outdated(fixes)).drop_nulls("outdated")
    store.each(store.relabel, Result.from_frame(labelled))


def note_change(store: Store, series: str = "") -> None:
    """Tells those who remember rows of the index that an evaluator, or a job, has changed it."""
    store.write(layout.last_change(series), uuid.uuid4().bytes)


def last_change(store: Store, series: str = "") -> bytes | None:
    return store.read(layout.last_change(series))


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
    return row | _grouped_sums(store, Result.from_row(row)) | {"file": name, "stamp": stamp}


def _grouped_sums(store: Store, result: Result) -> Row:
    key = result.evaluation_id
    try:
        if result.is_task:
            weights = store.read_table("samples", key)["weight"] if result.is_sample else 1.0
            questions = stored_questions(store, key).with_columns(weight=weights)
            plain = grouped_mistakes(questions)
            normalized = grouped_mistakes(questions.with_columns(acc="acc_norm"))
            sums = [*plain, normalized[0]]
        elif result.is_sample:
            sums = [
                one.to_list() for one in store.read_table("sample_groups", key, ["nll", "bytes"])
            ]
        else:
            sums = grouped_sums(store.read_table("spans", key, ["document", "nll", "bytes"]))
    except StoreError:  # it is then ranked without ties
        return {}
    return dict(zip(_SUMS, sums, strict=False))
