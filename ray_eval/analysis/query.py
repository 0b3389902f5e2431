"""Runs SQL over a store's tables and views, and writes the answer as CSV."""

import json
import re

import polars as pl
import polars.selectors as cs

from ray_eval.analysis.tables import Tables, table_names
from ray_eval.core.errors import InputError, printable, suggest
from ray_eval.store.scanning import naming_damage
from ray_eval.store.store import Store

_WRITING = {"ALTER", "CREATE", "DELETE", "DROP", "INSERT", "MERGE", "TRUNCATE", "UPDATE"}
_COMMENTS_AND_QUOTES = re.compile(r"--.*|/\*[\s\S]*?\*/|'[^']*'|\"[^\"]*\"")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def query(sql: str, store: Store) -> pl.DataFrame:
    names = table_names(store)
    words = re.findall(r"\w+", _COMMENTS_AND_QUOTES.sub(" ", sql).upper())
    if words == ["SHOW", "TABLES"]:
        return pl.DataFrame({"name": sorted(names)})
    # Polars would change its own copy of a table, and answer as if the store had changed.
    verbs = ["DELETE"] if "DELETE" in words else words[:1]
    if verbs and verbs[0] in _WRITING:
        raise InputError(f"A query only reads the store, so it cannot {verbs[0]}. Write a SELECT.")

    # A view takes time to make, so only those that the query may mean are made.
    mentioned = set(re.findall(r"\w+", sql.lower()))
    tables = Tables(store)
    frames = {name: getattr(tables, name) for name in names if name.lower() in mentioned}
    try:
        with naming_damage(store):
            return pl.SQLContext(frames).execute(sql, eager=True)
    except OSError as error:  # of a file that the query itself names
        raise InputError(f"The query failed: {error}. Check the path.") from None
    except pl.exceptions.PolarsError as error:
        fault = str(error).strip().partition("\n")[0].partition("; valid columns")[0]
        cure = _cure(fault, names, frames)
        raise InputError(f"The query failed: {fault.rstrip('.')}. {cure}") from None


def _cure(fault: str, names: list[str], frames: dict[str, pl.LazyFrame]) -> str:
    table = re.search(r"relation '(.*)' was not found", fault)
    if table:
        return suggest(table[1], names)
    column = re.search(r'column "(.*)"', fault)
    if column:
        known = {name for frame in frames.values() for name in frame.collect_schema()}
        return suggest(column[1], known)
    return "docs/tables.md lists the columns."


def as_csv(rows: pl.DataFrame) -> str:
    """Writes CSV that is safe to open in a spreadsheet, or to print in a terminal.

    Text that would be taken for a formula gets an apostrophe in front. Control characters other
    than tabs and line ends are written as escapes.
    """
    complex_columns = rows.select(cs.nested() | cs.binary() | cs.duration())
    rows = rows.with_columns(map(_as_json, complex_columns))
    texts = (cs.string() | cs.categorical() | cs.enum()).cast(pl.String)
    rows = rows.with_columns(texts.str.replace(_FORMULA, "'$1"))
    headers = pl.Series(rows.columns, dtype=pl.String).str.replace(_FORMULA, "'$1")
    rows = rows.rename(dict(zip(rows.columns, headers, strict=True)))
    # Quoted, or a spreadsheet that splits at semicolons could find a formula inside a text.
    csv = rows.write_csv(quote_style="non_numeric")
    return _CONTROLS.sub(lambda control: printable(control[0]), csv)


def _as_json(column: pl.Series) -> pl.Series:
    texts = [
        None if value is None else json.dumps(value, ensure_ascii=False, default=str)
        for value in column.to_list()
    ]
    return pl.Series(column.name, texts, pl.String)
