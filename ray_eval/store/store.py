"""A store's tables. An evaluation's row in `results` is written last, and marks it as finished."""

import io
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.store import checksums, layout
from ray_eval.store.columns import Columns, Row
from ray_eval.store.files import StoreError, StoreFiles
from ray_eval.store.formats import FORMAT_VERSION, upgraded_file, upgraded_row
from ray_eval.store.layout import StorePath
from ray_eval.store.records import Comparison, Result
from ray_eval.store.schemas import (
    OF_CHATS,
    OF_EVERY_RESULT,
    OF_EVERY_SAMPLE,
    OF_EVERY_TASK,
    OF_LM_EVAL,
    SCHEMAS,
    TABLES,
)

_LABELS = ("series", "step", "tags")
_NAMES = (
    "model",
    "corpus",
    "model_source",
    "tokenizer",
    "corpus_source",
    "listed_at",
    "recipe",
    *_LABELS,
)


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
        if result.metrics is not None:
            names += OF_LM_EVAL
        if result.records_id and not self.has_table("records", result.records_id):
            return False
        return all(self.has_table(name, result.evaluation_id) for name in names)

    def table_folder(self, name: str, key: str) -> Location:
        return self.locate(layout.table(name, key))

    def read_table(self, name: str, key: str, columns: list[str] | None = None) -> pl.DataFrame:
        """Reads a table that has one file for each id."""
        file = layout.table_file(name, key)
        table = self.read_parquet(file, columns)
        if table is None:
            raise self._damaged(file)
        return pl.DataFrame(table) if columns else upgraded_file(name, table)

    def rows(self, name: str, key: str) -> list[Row]:
        """Returns no rows of an optional table that was not asked for."""
        return self.read_table(name, key).to_dicts() if self.has_table(name, key) else []

    # Results and comparisons have a file for each row. A result has a row, its listing, for each
    # pair of names that it was asked for by.

    def finished(self) -> set[str]:
        """Returns the ids that have a file in `results`."""
        return set(self.keys("results"))

    def result(self, evaluation_id: str) -> Result | None:
        row = self._newest("results", evaluation_id)
        return Result.from_row(row) if row else None

    def write_result(self, row: Row) -> None:
        """Also brings up to date the rows that list the evaluation under other names."""
        row = {"format": FORMAT_VERSION} | row
        for listing in self._rows("results", row["evaluation_id"]).values():
            labels = {"is_default_context": listing["is_default_context"]}
            self._write_listing(row | labels | {name: listing[name] for name in _NAMES})
            if (listing["model"], listing["corpus"]) == (row["model"], row["corpus"]):
                row |= labels | {"listed_at": listing["listed_at"]}  # scored again, but no newer
        self._write_listing(row)
        self._drop_damaged("results", row["evaluation_id"])

    def list_under(self, evaluation_id: str, names: Row) -> Result:
        """Returns a finished evaluation's result under these names, and lists it so if need be."""
        listing = self.row_at(_listing_file(names | {"evaluation_id": evaluation_id}))
        if listing is None:
            newest = self._newest("results", evaluation_id)
            if newest is None:
                folder = self.table_folder("results", evaluation_id)
                raise StoreError(f"{folder} went missing while the job ran. Run the job again.")
            return self.list_again(Result.from_row(newest | names))
        labels = {name: names[name] for name in _LABELS}
        # A job that gives no labels leaves alone those that another gave.
        if any(labels.values()) and listing | labels != listing:
            listing |= labels
            self._write_listing(listing)
        return Result.from_row(listing)

    def list_again(self, result: Result) -> Result:
        listed = replace(result, listed_at=datetime.now(UTC))
        self._write_listing(listed.to_row())
        return listed

    def relabel(self, result: Result) -> Result:
        """Rewrites a result's listing, which keeps its place in time."""
        self._write_listing(result.to_row())
        return result

    def comparison(self, comparison_id: str) -> Comparison | None:
        row = self._newest("comparisons", comparison_id)
        return Comparison.from_row(row) if row else None

    def write_comparison(self, row: Row) -> None:
        """Takes away any row that gives older figures under other names, with its verdict."""
        key = row["comparison_id"]
        names = [row[name] for name in ("reference", "candidate", "corpus", "is_noise_floor")]
        self._write_row(layout.row_file("comparisons", key, names), row)
        for file, listed in self._rows("comparisons", key).items():
            if listed["created_at"] < row["created_at"]:
                self.delete(file)
        self._drop_damaged("comparisons", key)

    def comparisons(self) -> list[Comparison]:
        return list(filter(None, self.each(self.comparison, self.keys("comparisons"))))

    def row_at(self, file: StorePath) -> Row | None:
        stored = self.read_parquet(file)
        return None if stored is None else upgraded_row(layout.table_of(file), stored)

    # What goes with the tables: the tokenizers that decode their ids, and what people read.

    def keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.write_if_changed(layout.tokenizer(tokenizer.fingerprint), tokenizer.to_json().encode())

    def tokenizer(self, fingerprint: str) -> Tokenizer:
        file = layout.tokenizer(fingerprint)
        try:
            return Tokenizer.from_json((self.read(file) or b"").decode())
        except (ValueError, KeyError):
            raise self._damaged(file) from None

    def write_summary(self, run_id: str, markdown: str) -> None:
        for file in layout.summary(run_id), layout.SUMMARY:
            self.write(file, markdown.encode())

    def write_report(self, page: str) -> Location:
        self.write(layout.REPORT, page.encode(errors="replace"))
        return self.locate(layout.REPORT)

    def _rows(self, table: str, key: str) -> dict[StorePath, Row]:
        rows = {file: self.row_at(file) for file in self.files_of(table, key)}
        return {file: row for file, row in rows.items() if row}

    def _newest(self, table: str, key: str) -> Row | None:
        return max(self._rows(table, key).values(), key=lambda row: row["created_at"], default=None)

    def _damaged(self, file: StorePath) -> StoreError:
        return StoreError(
            f"{self.locate(file)} is missing or damaged. Run its job again with --rescore."
        )

    def _drop_damaged(self, table: str, key: str) -> None:
        """Deletes damaged rows, which added only their names, and would stop every reader."""
        for file in self.files_of(table, key):
            if self.read_parquet(file, []) is None:
                self.delete(file)

    def _write_listing(self, row: Row) -> None:
        self._write_row(_listing_file(row), row)

    def _write_row(self, file: StorePath, row: Row) -> None:
        columns = SCHEMAS[layout.table_of(file)]
        self.write(file, as_parquet(pl.DataFrame([row], columns), columns))


def _listing_file(row: Row) -> StorePath:
    return layout.row_file("results", row["evaluation_id"], [row["model"], row["corpus"]])


def as_parquet(frame: pl.DataFrame, columns: Columns) -> bytes:
    buffer = io.BytesIO()
    absent = (OF_CHATS.keys() & columns.keys()) - set(frame.columns)
    declared = frame.with_columns(**dict.fromkeys(absent)).select(list(columns))
    unlike = [name for name, dtype in declared.schema.items() if dtype != columns[name]]
    declared = declared.cast({name: columns[name] for name in unlike})
    declared.write_parquet(buffer, metadata=checksums.BLANK)
    return checksums.filled_in(buffer.getvalue())
