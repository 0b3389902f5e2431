"""SQL over a store's tables and views, and the answer as CSV or JSON."""

import json
import re

import polars as pl
import polars.selectors as cs

from ray_eval.analysis.tables import VIEWS, Tables
from ray_eval.core.errors import InputError, printable, suggest
from ray_eval.store.scanning import naming_damage
from ray_eval.store.schemas import SCHEMAS
from ray_eval.store.store import Store

_NAMES = (*SCHEMAS, *VIEWS)
_WRITING = {"ALTER", "CREATE", "DELETE", "DROP", "INSERT", "MERGE", "TRUNCATE", "UPDATE"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def query(sql: str, store: Store) -> pl.DataFrame:
    words = re.findall(r"\w+", re.sub(r"--.*|/\*[\s\S]*?\*/|'[^']*'|\"[^\"]*\"", " ", sql).upper())
    if words == ["SHOW", "TABLES"]:
        return pl.DataFrame({"name": sorted(_NAMES)})
    # Polars would change its own copy of a table, and answer as if the store had changed.
    for word in _WRITING.intersection(words[:1]) | ({"DELETE"} & set(words)):
        raise InputError(f"A query only reads the store, so it cannot {word}. Write a SELECT.")
    # Only those that it may mean, since a view takes time to make.
    named, tables = {word.lower() for word in re.findall(r"\w+", sql)}, Tables(store)
    context = pl.SQLContext({name: getattr(tables, name) for name in _NAMES if name in named})
    try:
        with naming_damage(store):
            return context.execute(sql, eager=True)
    except OSError as error:  # of a file that the query itself names
        raise InputError(f"The query failed: {error}. Check the path.") from None
    except pl.exceptions.PolarsError as error:
        fault = str(error).strip().partition("\n")[0].partition("; valid columns")[0]
    cure = "docs/tables.md lists the columns."
    if table := re.search(r"relation '(.*)' was not found", fault):
        cure = suggest(table[1], _NAMES)
    elif column := re.search(r'column "(.*)"', fault):
        known = {name for table in context.tables() for name in _columns(context, table)}
        cure = suggest(column[1], known)
    raise InputError(f"The query failed: {fault.rstrip('.')}. {cure}")


def _columns(context: pl.SQLContext[pl.LazyFrame], table: str) -> list[str]:
    return context.execute(f"SELECT * FROM {table}").collect_schema().names()


def as_csv(rows: pl.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front.

    Control characters other than tabs and line ends are spelled out, since it may go to a terminal.
    """
    flat = rows.with_columns(
        pl.Series(
            name, [None if v is None else _as_json(v) for v in rows[name].to_list()], pl.String
        )
        for name in rows.select(cs.nested() | cs.binary() | cs.duration()).columns
    )
    texts = (cs.string() | cs.categorical() | cs.enum()).cast(pl.String)
    guarded = flat.with_columns(texts.str.replace(_FORMULA, "'$1"))
    headers = pl.Series(guarded.columns, dtype=pl.String).str.replace(_FORMULA, "'$1")
    # Quoted, or a spreadsheet that splits at semicolons could find a formula inside a text.
    renamed = guarded.rename(dict(zip(guarded.columns, headers, strict=True)))
    return _CONTROLS.sub(lambda c: printable(c[0]), renamed.write_csv(quote_style="non_numeric"))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
