"""A store's tables. An evaluation's row in `results` is written last, and marks it as finished."""

import io
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import TASK
from ray_eval.store import checksums, layout
from ray_eval.store.columns import Columns
from ray_eval.store.files import StoreError, StoreFiles
from ray_eval.store.formats import FORMAT_VERSION, upgraded_file, upgraded_row
from ray_eval.store.layout import StorePath
from ray_eval.store.records import Result
from ray_eval.store.schemas import (
    OF_EVERY_RESULT,
    OF_EVERY_SAMPLE,
    OF_EVERY_TASK,
    SCHEMAS,
    TABLES,
)

Row = dict[str, Any]

_LABELS = ("series", "step", "tags")
_NAMES = ("model", "corpus", "model_source", "tokenizer", "corpus_source", "listed_at", *_LABELS)


class Store(StoreFiles):
    def write_table(
        self, name: str, key: str, frames: Iterable[pl.DataFrame], columns: Columns | None = None
    ) -> None:
        """Writes the rows of one evaluation, comparison or run, whose id is the first column.

        `columns` are needed for a table that a measure declares.
        """
        columns = columns or SCHEMAS[name]
        id_column = next(iter(columns))
        written = set()
        for number, frame in enumerate(frames):
            undeclared = set(frame.columns) - columns.keys()
            if undeclared and name not in SCHEMAS:
                raise ValueError(f"a measure gave {name} the undeclared column {min(undeclared)!r}")
            file = layout.table_file(name, key, number)
            self.write(file, as_parquet(frame.with_columns(pl.lit(key).alias(id_column)), columns))
            written.add(file)
        for stale in set(self.files_of(name, key)) - written:
            self.delete(stale)

    def declare_table(self, name: str, columns: Columns) -> None:
        """Tells every reader of the store about a table that a measure adds to each result."""
        known = (SCHEMAS | self.declared_tables()).get(name)
        if known is None:
            self.write(layout.schema(name), as_parquet(pl.DataFrame(schema=columns), columns))
        elif known != columns:
            raise InputError(
                f"The table {name!r} in {self.root} has other columns than the measure declares. "
                "Give the new table another name."
            )

    def declared_tables(self) -> dict[str, Columns]:
        tables = {}
        for file in self.sizes(layout.schema()):
            name = file.removesuffix(".parquet")
            empty = self.read_parquet(layout.schema(name))
            if empty is not None:
                tables[name] = dict(pl.DataFrame(empty).schema)
        return tables

    def result_tables(self) -> dict[str, Columns]:
        """Returns the tables, other than `results`, that hold rows by evaluation id."""
        built_in = {name: columns for name, columns in TABLES.items() if name != "results"}
        return built_in | self.declared_tables()

    def files_of(self, table: str, key: str = "") -> list[StorePath]:
        folder = layout.table(table, key)
        names = self.sizes(folder, recursive=True)
        return [layout.inside(folder, name) for name in names if name.endswith(".parquet")]

    def keys(self, table: str) -> list[str]:
        """Returns the ids under which the table has rows."""
        return list(dict.fromkeys(file.split("/")[1] for file in self.files_of(table)))

    def has_table(self, name: str, key: str) -> bool:
        return self.holds(layout.table_file(name, key))

    def has_tables_of(self, result: Result) -> bool:
        names = list(OF_EVERY_RESULT)
        if result.has_tokens:
            names += ["tokens"]
        if result.temperatures:
            names += ["temperatures", "costliest_tokens"]
        if result.is_sample:
            names += OF_EVERY_SAMPLE
        if result.is_task:
            names += OF_EVERY_TASK
        return all(self.has_table(name, result.evaluation_id) for name in names)

    def table_folder(self, name: str, key: str) -> Location:
        return self.locate(layout.table(name, key))

    def read_table(self, name: str, key: str, columns: list[str] | None = None) -> pl.DataFrame:
        """Of a table that has one file for each evaluation or comparison."""
        if (table := self.read_parquet(file := layout.table_file(name, key), columns)) is None:
            raise StoreError(
                f"{self.locate(file)} is missing or damaged. Run its job again with --rescore."
            )
        return pl.DataFrame(table) if columns else upgraded_file(name, table)

    def rows(self, name: str, key: str) -> list[Row]:
        """No rows, of an optional table that was not asked for."""
        return self.read_table(name, key).to_dicts() if self.has_table(name, key) else []

    # Results and comparisons, which have a file for each row.

    def finished(self) -> set[str]:
        """The ids that have a file in `results`."""
        return set(self.keys("results"))

    def listings(self, evaluation_id: str) -> list[Row]:
        """Its rows in `results`: one for each pair of names that it was asked for by."""
        return [row for _, row in self._rows("results", evaluation_id)]

    def result(self, evaluation_id: str) -> Row | None:
        return max(self.listings(evaluation_id), key=lambda row: row["created_at"], default=None)

    def write_result(self, row: Row) -> None:
        """Also brings up to date the rows that list the evaluation under other names."""
        row = {"format": FORMAT_VERSION} | row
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
        self._write_row(file, row)
        for other, listed in self._rows("comparisons", row["comparison_id"]):
            if listed["created_at"] < row["created_at"]:
                self.delete(other)
        self._drop_damaged("comparisons", row["comparison_id"])

    def comparisons_of(self, ids: set[str]) -> list[str]:
        """The ids of those that have one of these results on either side."""
        rows = filter(None, self.each(self.comparison, self.keys("comparisons")))
        return [r["comparison_id"] for r in rows if ids & {r["evaluation_id"], r["reference_id"]}]

    def row_at(self, file: StorePath) -> Row | None:
        stored = self.read_parquet(file)
        return None if stored is None else upgraded_row(layout.table_of(file), stored)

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

    def _rows(self, table: str, key: str) -> Iterator[tuple[StorePath, Row]]:
        return ((file, row) for file in self.files_of(table, key) if (row := self.row_at(file)))

    def _drop_damaged(self, table: str, key: str) -> None:
        """Such a row said no more than its names, and would stop every reader of the table."""
        for file in self.files_of(table, key):
            if self.read_parquet(file, []) is None:
                self.delete(file)

    def _write_listing(self, row: Row) -> None:
        self._write_row(_listing_file(row), row)

    def _write_row(self, file: StorePath, row: Row) -> None:
        columns = SCHEMAS[layout.table_of(file)]
        self.write(file, as_parquet(pl.DataFrame([row], columns), columns))


def is_sample(row: Mapping[str, Any]) -> bool:
    """Whether a result, comparison or change rests on only some of the documents."""
    return (row.get("share_scored") or 1) < 1


def is_task(row: Mapping[str, Any]) -> bool:
    """Whether a result, comparison or change is of questions."""
    return row.get("protocol") == TASK


def _listing_file(row: Row) -> StorePath:
    return layout.row_file("results", row["evaluation_id"], [row["model"], row["corpus"]])


def as_parquet(frame: pl.DataFrame, columns: Columns) -> bytes:
    buffer = io.BytesIO()
    declared = frame.select(pl.col(name).cast(dtype) for name, dtype in columns.items())
    declared.write_parquet(buffer, metadata=checksums.BLANK)
    return checksums.filled_in(buffer.getvalue())
