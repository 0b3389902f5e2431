"""A store of an earlier format that no job has migrated yet, perhaps because it is read-only."""

import json
from dataclasses import dataclass

import polars as pl

from ray_eval.store import layout
from ray_eval.store.columns import Row
from ray_eval.store.corrections import corrected, corrections_of, may_be_corrected
from ray_eval.store.formats import FORMAT_VERSION
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store


@dataclass(frozen=True, kw_only=True)
class EarlierStore(Store):
    """Corrects each row that is read, and leaves the files as they are."""

    version: int

    def corrects(self, table: str) -> bool:
        return bool(corrections_of(table, self.version))

    def read_table(self, name: str, key: str, columns: list[str] | None = None) -> pl.DataFrame:
        if not self.corrects(name) or (columns and not any(map(may_be_corrected, columns))):
            return super().read_table(name, key, columns)
        rows = self.corrected(name, super().read_table(name, key))
        return rows.select(columns) if columns else rows

    def row_at(self, file: StorePath) -> Row | None:
        row = super().row_at(file)
        if row is None or self._is_migrated():
            return row
        return corrected(self, corrections_of(layout.table_of(file), self.version), [row])[0]

    def corrected(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Takes all the rows of any number of ids."""
        if not self.corrects(table) or rows.is_empty() or self._is_migrated():
            return rows
        by_id = rows.with_row_index("place").partition_by(rows.columns[0])
        corrections = corrections_of(table, self.version)
        groups = self.each(lambda own: corrected(self, corrections, own.to_dicts()), by_id)
        found = sorted((row for group in groups for row in group), key=lambda row: row["place"])
        return rows.with_columns(
            pl.Series(name, [row[name] for row in found], rows.schema[name])
            for name in filter(may_be_corrected, rows.columns)
        )

    def _is_migrated(self) -> bool:
        """Says whether a job has migrated the store since it was opened."""
        return bool(json.loads(self.read(layout.MARKER) or b"")["format"] == FORMAT_VERSION)
