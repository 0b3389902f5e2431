"""Turns typed records into the rows of a table, and back.

A field is a column of the same name. A field that is a record gives its own columns, and an
`Interval` called `ppl` gives `ppl`, `ppl_low` and `ppl_high`.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, NamedTuple, Self, get_args, get_origin

import polars as pl

Row = dict[str, Any]
Columns = dict[str, pl.DataType]

_DTYPES: dict[type, pl.DataType] = {
    str: pl.String(),
    int: pl.Int64(),
    float: pl.Float64(),
    bool: pl.Boolean(),
    datetime: pl.Datetime("us", "UTC"),
}


def text(names: str) -> Columns:
    return dict.fromkeys(names.split(), pl.String())


def counts(names: str) -> Columns:
    return dict.fromkeys(names.split(), pl.Int64())


def reals(names: str) -> Columns:
    return dict.fromkeys(names.split(), pl.Float64())


def flags(names: str) -> Columns:
    return dict.fromkeys(names.split(), pl.Boolean())


def intervals(names: str) -> Columns:
    return {end: pl.Float64() for name in names.split() for end in _ends_of(name)}


class Interval(NamedTuple):
    """An estimate with its 95% interval. What cannot be known is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    @classmethod
    def columns(cls) -> Columns:
        columns: Columns = {}
        for field in fields(cls):
            name = field.name
            kind = _kind(field)
            if kind is Interval:
                columns |= intervals(name)
            elif _is_record(kind):
                columns |= kind.columns()
            else:
                columns[name] = _dtype(kind)
        return columns

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Ignores other columns. A field with a default takes it where the row has no value."""
        kind: type = cls
        return cls(**{name: read(row) for name, read in _readers(kind)})

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> list[Self]:
        return [cls.from_row(row) for row in frame.iter_rows(named=True)]

    @classmethod
    def to_frame(cls, records: Iterable[Self]) -> pl.DataFrame:
        return pl.DataFrame([record.to_row() for record in records], cls.columns())

    def to_row(self) -> Row:
        row: Row = {}
        for field in fields(self):
            name = field.name
            value = getattr(self, name)
            if isinstance(value, Interval):
                row |= zip(_ends_of(name), value, strict=True)
            elif isinstance(value, Record):
                row |= value.to_row()
            elif isinstance(value, tuple):
                row[name] = [item.to_row() if isinstance(item, Record) else item for item in value]
            else:
                row[name] = value
        return row


def _kind(field: Field[Any]) -> Any:
    """Returns the field's type, without its `| None`."""
    options = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
    (kind,) = (option for option in options if option is not NoneType)
    return kind


def _dtype(kind: Any) -> pl.DataType:
    if get_origin(kind) is tuple:
        return pl.List(_dtype(get_args(kind)[0]))
    return pl.Struct(kind.columns()) if _is_record(kind) else _DTYPES[kind]


@functools.cache
def _readers(record: type) -> list[tuple[str, Callable[[Mapping[str, Any]], Any]]]:
    """Works out once how each field is read from a row, since views read thousands."""
    return [(field.name, _reader(field)) for field in fields(record)]


def _reader(field: Field[Any]) -> Callable[[Mapping[str, Any]], Any]:
    name = field.name
    kind = _kind(field)
    if kind is Interval:
        value, low, high = _ends_of(name)
        return lambda row: Interval(row.get(value), row.get(low), row.get(high))
    if _is_record(kind):
        return lambda row: kind.from_row(row)
    if get_origin(kind) is not tuple and field.default is None:
        return operator.methodcaller("get", name)
    if get_origin(kind) is not tuple and field.default is MISSING:
        return operator.itemgetter(name)

    def read(row: Mapping[str, Any]) -> Any:
        cell = row[name] if field.default is MISSING else row.get(name)
        if cell is None and field.default is not MISSING:
            return field.default
        if not isinstance(cell, list | tuple):
            return cell
        item = get_args(kind)[0]
        return tuple(map(item.from_row, cell) if _is_record(item) else cell)

    return read


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Record)


def _ends_of(name: str) -> tuple[str, str, str]:
    return name, f"{name}_low", f"{name}_high"
