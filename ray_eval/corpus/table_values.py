"""Turns a table's nested values back into the JSON that they were made from."""

import json
from typing import Any

import pyarrow as pa

from ray_eval.core.errors import InputError, summarize


def has_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(map(has_json, _inner(kind)))


def has_records(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or any(map(has_records, _inner(kind)))


def values_of(column: pa.Array | pa.ChunkedArray, name: str) -> list[Any]:
    """Reads Arrow's JSON type, and drops the nulls that give each record the keys of all."""
    values: list[Any] = column.to_pylist()
    if not (has_json(column.type) or has_records(column.type)):
        return values
    try:
        return [_as_written(value, column.type) for value in values]
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the column {name!r} has the type JSON, and a value that is not ({summarize(error)}). "
            "Write it again."
        ) from None


def _as_written(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        # The content of a turn that only calls a tool really is null.
        kept = {"content"} if "role" in value else set()
        return {
            field.name: _as_written(value[field.name], field.type)
            for field in kind
            if value[field.name] is not None or field.name in kept
        }
    if isinstance(value, list) and kind.num_fields:
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _inner(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(number).type for number in range(kind.num_fields)]
