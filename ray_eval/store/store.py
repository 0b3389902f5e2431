"""A store's tables. An evaluation's row in `results` is written last, and marks it as finished."""

import io
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl
import pyarrow as pa

from ray_eval.core.files import Location
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import TASK
from ray_eval.store import layout, seals
from ray_eval.store.files import StoreError, StoreFiles
from ray_eval.store.layout import StorePath
from ray_eval.store.schemas import (
    OF_EVERY_RESULT,
    OF_EVERY_SAMPLE,
    OF_EVERY_TASK,
    SCHEMAS,
    in_this_format,
)

Row = dict[str, Any]

_COMPARISONS = layout.table("comparisons")
_LABELS = ("series", "step", "tags")
_NAMES = ("model", "corpus", "model_source", "tokenizer", "corpus_source", "listed_at", *_LABELS)


class Store(StoreFiles):
    def write_table(self, name: str, key: str, frames: Iterable[pl.DataFrame]) -> None:
        """The rows of one evaluation or comparison, whose id is a table's first column."""
        written = set()
        for number, frame in enumerate(frames):
            written.add(file := layout.table_file(name, key, number))
            labelled = frame.with_columns(pl.lit(key).alias(next(iter(SCHEMAS[name]))))
            self.write(file, as_parquet(name, labelled))
        for stale in set(self._files(name, key)) - written:
            self.delete(stale)

    def keys(self, table: str) -> list[str]:
        files = self.sizes(layout.table(table), recursive=True)
        return [name.partition("/")[0] for name in files if name.endswith("/000000.parquet")]

    def has_table(self, name: str, key: str) -> bool:
        return self.holds(layout.table_file(name, key))

    def has_tables_of(self, result: Row) -> bool:
        names = [*OF_EVERY_RESULT, *["tokens"] * bool(result["has_tokens"])]
        names += ["temperatures", "costliest_tokens"] * bool(result["temperatures"])
        names += OF_EVERY_SAMPLE * is_sample(result) + OF_EVERY_TASK * is_task(result)
        return all(self.has_table(name, result["evaluation_id"]) for name in names)

    def table_folder(self, name: str, key: str) -> Location:
        return self.locate(layout.table(name, key))

    def read_table(self, name: str, key: str, columns: list[str] | None = None) -> pl.DataFrame:
        """Of a table that has one file for each evaluation or comparison."""
        if (table := self.read_parquet(file := layout.table_file(name, key), columns)) is None:
            raise StoreError(
                f"{self.locate(file)} is missing or damaged. Run its job again with --rescore."
            )
        return pl.DataFrame(table) if columns else completed(name, table)

    def rows(self, name: str, key: str) -> list[Row]:
        """No rows, of an optional table that was not asked for."""
        return self.read_table(name, key).to_dicts() if self.has_table(name, key) else []

    # Results and comparisons, which have a file for each row.

    def finished(self) -> set[str]:
        """The ids that have a file in `results`."""
        names = self.sizes(layout.table("results"), recursive=True)
        return {name.partition("/")[0] for name in names if name.endswith(".parquet")}

    def listings(self, evaluation_id: str) -> list[Row]:
        """Its rows in `results`: one for each pair of names that it was asked for by."""
        return [row for _, row in self._rows("results", evaluation_id)]

    def result(self, evaluation_id: str) -> Row | None:
        return max(self.listings(evaluation_id), key=lambda row: row["created_at"], default=None)

    def write_result(self, row: Row) -> None:
        """Also brings up to date the rows that list the evaluation under other names."""
        for listing in self.listings(row["evaluation_id"]):
            self._write_listing(row | {name: listing[name] for name in _NAMES})
            if (listing["model"], listing["corpus"]) == (row["model"], row["corpus"]):
                row = row | {"listed_at": listing["listed_at"]}  # scored again, but no newer
        self._write_listing(row)
        self._drop_damaged("results", row["evaluation_id"])

    def list_under(self, evaluation_id: str, names: Row) -> Row:
        """The row of a finished evaluation under these names, added if it is not there."""
        listing = self.row_at(_listing_file(names | {"evaluation_id": evaluation_id}))
        if listing is None:
            if (result := self.result(evaluation_id)) is None:
                folder = self.table_folder("results", evaluation_id)
                raise StoreError(f"{folder} went missing while the job ran. Run the job again.")
            return self.list_again(result | names)
        labels = {name: names[name] for name in _LABELS}
        # A job that gives none leaves alone those that another gave.
        if any(labels.values()) and listing | labels != listing:
            self._write_listing(listing := listing | labels)
        return listing

    def list_again(self, listing: Row) -> Row:
        self._write_listing(row := listing | {"listed_at": datetime.now(UTC)})
        return row

    def comparison(self, comparison_id: str) -> Row | None:
        rows = (row for _, row in self._rows("comparisons", comparison_id))
        return max(rows, key=lambda row: row["created_at"], default=None)

    def write_comparison(self, row: Row) -> None:
        """Takes away any row that gives older figures under other names, with its verdict."""
        names = [row[name] for name in ("reference", "candidate", "corpus", "is_noise_floor")]
        file = layout.row_file("comparisons", row["comparison_id"], names)
        self.write(file, as_parquet("comparisons", pl.DataFrame([row], SCHEMAS["comparisons"])))
        for other, listed in self._rows("comparisons", row["comparison_id"]):
            if listed["created_at"] < row["created_at"]:
                self.delete(other)
        self._drop_damaged("comparisons", row["comparison_id"])

    def drop_dependents(self, evaluation_id: str) -> None:
        """What was made from a result, and would outlast its replacement."""
        self.delete(layout.table("baselines", evaluation_id))
        for key in self.comparisons_of({evaluation_id}):
            self.delete(layout.table("comparisons", key))

    def comparisons_of(self, ids: set[str]) -> list[str]:
        """The ids of those that have one of these results on either side."""
        keys = {name.partition("/")[0] for name in self.sizes(_COMPARISONS, recursive=True)}
        rows = filter(None, self.each(self.comparison, keys))
        return [r["comparison_id"] for r in rows if ids & {r["evaluation_id"], r["reference_id"]}]

    def row_at(self, file: StorePath) -> Row | None:
        if (table := self.read_parquet(file)) is None:
            return None
        name = file.partition("/")[0]
        is_complete = table.num_columns == len(SCHEMAS[name])
        return dict(table.to_pylist()[0]) if is_complete else completed(name, table).to_dicts()[0]

    # What goes with the tables: the tokenizers that spell their ids, and what people read.

    def keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.write_once(layout.tokenizer(tokenizer.fingerprint), tokenizer.to_json().encode())

    def tokenizer(self, fingerprint: str) -> Tokenizer:
        content = self.read(file := layout.tokenizer(fingerprint))
        try:
            return Tokenizer.from_json((content or b"").decode())
        except (ValueError, KeyError):
            raise StoreError(
                f"{self.locate(file)} is missing or damaged. Run its job again with --rescore."
            ) from None

    def write_summary(self, run_id: str, markdown: str) -> None:
        for file in layout.summary(run_id), layout.SUMMARY:
            self.write(file, markdown.encode())

    def write_report(self, page: str) -> Location:
        self.write(layout.REPORT, page.encode(errors="replace"))
        return self.locate(layout.REPORT)

    def _files(self, table: str, key: str) -> list[StorePath]:
        names = self.sizes(folder := layout.table(table, key))
        return [layout.inside(folder, name) for name in names if name.endswith(".parquet")]

    def _rows(self, table: str, key: str) -> Iterator[tuple[StorePath, Row]]:
        return ((file, row) for file in self._files(table, key) if (row := self.row_at(file)))

    def _drop_damaged(self, table: str, key: str) -> None:
        """Such a row said no more than its names, and would stop every reader of the table."""
        for file in self._files(table, key):
            if self.read_parquet(file, []) is None:
                self.delete(file)

    def _write_listing(self, row: Row) -> None:
        self.write(
            _listing_file(row), as_parquet("results", pl.DataFrame([row], SCHEMAS["results"]))
        )


def is_sample(row: Mapping[str, Any]) -> bool:
    """Whether a result, comparison or change rests on only some of the documents."""
    return (row.get("share_scored") or 1) < 1


def is_task(row: Mapping[str, Any]) -> bool:
    """Whether a result, comparison or change is of questions."""
    return row.get("protocol") == TASK


def _listing_file(row: Row) -> StorePath:
    return layout.row_file("results", row["evaluation_id"], [row["model"], row["corpus"]])


def completed(table: str, stored: pa.Table) -> pl.DataFrame:
    """With the columns that came after its format."""
    rows = pl.DataFrame(stored)
    added = {n: pl.lit(None, kind) for n, kind in SCHEMAS[table].items() if n not in rows}
    return in_this_format(table, rows.lazy().with_columns(**added)).collect() if added else rows


def as_parquet(table: str, frame: pl.DataFrame) -> bytes:
    columns = (pl.col(name).cast(dtype) for name, dtype in SCHEMAS[table].items())
    frame.select(columns).write_parquet(buffer := io.BytesIO(), metadata=seals.BLANK)
    return seals.sealed(buffer.getvalue())
