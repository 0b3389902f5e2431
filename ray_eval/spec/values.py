"""The types of a job's values, and the forms in which each may be given.

Polars is imported only where a value is checked, since `--help` needs just the types.
"""

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
)

if TYPE_CHECKING:
    from polars import DataFrame
else:
    DataFrame = Any


def as_whole_number(value: Any) -> Any:
    """Takes 1e3, and YAML's 1_000, for 1000."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(_\d{3})+", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


_WHOLE = BeforeValidator(as_whole_number)
Count = Annotated[int, Field(strict=True, ge=1, lt=2**62), _WHOLE]
Step = Annotated[int, Field(strict=True, ge=0, lt=2**62), _WHOLE]
Shots = Annotated[int, Field(strict=True, ge=0, le=1000), _WHOLE]
Seed = Annotated[int, Field(strict=True), _WHOLE]


def no_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `off` so, and pydantic would take it for a number
        raise ValueError("expected a number. Use null to remove a limit.")
    return value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(no_bool)]


def _below_one(value: float) -> float:
    if value >= 1:
        raise ValueError("expected a share below 1. For 1%, give 0.01.")
    return value


Precision = Annotated[Positive, AfterValidator(_below_one)]


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]


def _command(given: Any) -> tuple[str, ...]:
    words = shlex.split(given) if isinstance(given, str) else given
    command = tuple(map(str, words)) if isinstance(words, list | tuple) else ()
    line = " ".join(command)
    if "{source}" not in line or "{target}" not in line:
        raise ValueError("expected a command with {source} and {target} in it.")
    return command


def _factory(given: Any) -> str | Callable[..., Any]:
    if hasattr(given, "state_dict"):
        raise ValueError("this is a module. Give a function: lambda: (module, characters).")
    if callable(given) or (isinstance(given, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", given)):
        return given  # type: ignore[no-any-return]
    raise ValueError("expected 'module:function', or in Python the function itself.")


def _source(given: Any) -> str | DataFrame:
    import polars as pl

    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return os.fspath(given)
    if isinstance(given, list | tuple) and all(isinstance(text, str | None) for text in given):
        return pl.DataFrame({"text": given}, {"text": pl.String})
    if isinstance(given, pl.DataFrame):
        return given
    if hasattr(given, "to_polars"):  # as a data set of `datasets` has
        has_transform = getattr(given, "format", {}).get("type") == "custom"
        # Its table is from before the transform.
        return _source(list(given)) if has_transform else pl.DataFrame(given.to_polars())
    with contextlib.suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        if is_in_memory(given):
            return _frame_of([_record(_plain(row)) for row in given])
    raise ValueError(
        "expected a path or a name, or in Python a polars DataFrame, or a list of strings, of "
        "records or of rows of ids."
    )


def _frame_of(records: list[dict[str, Any]]) -> DataFrame:
    """A chat's nested fields become JSON, since polars would give all the same keys and types."""
    import polars as pl

    values = [(name, value) for record in records for name, value in record.items()]
    nested = set()
    if any(_is_chat(value) for _, value in values):
        nested = {name for name, value in values if isinstance(value, dict | list)}

    def cell(name: str, value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):  # an empty cell of pandas
            return None
        return json.dumps(value, default=_as_json) if name in nested else value

    rows = [{name: cell(name, value) for name, value in record.items()} for record in records]
    as_json = pl.Extension("arrow.json", pl.String, "")
    frame = pl.DataFrame(rows, infer_schema_length=None)
    return frame.with_columns(frame[name].ext.to(as_json) for name in nested)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def is_in_memory(given: Any) -> bool:
    return isinstance(given, list | tuple) or is_table(given)


def is_table(given: Any) -> bool:
    import polars as pl

    return isinstance(given, pl.DataFrame) or hasattr(given, "to_polars") or _is_matrix(given)


def _is_matrix(given: Any) -> bool:
    return hasattr(given, "tolist") and getattr(given, "ndim", 0) == 2


def _plain(value: Any) -> Any:
    """Turns arrays and tensors into lists."""
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _record(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict | list):
        raise TypeError
    return row if isinstance(row, dict) else {"input_ids": row}


def _ids(given: Any) -> str | tuple[str, ...]:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, list | tuple | set) and all(type(one) in (str, int) for one in given):
        return tuple(map(str, given))
    raise ValueError("expected a list of ids, in quotes, or the path of a file of them.")


Source = Annotated[str | DataFrame, PlainValidator(_source), WithJsonSchema({"type": "string"})]
Ids = Annotated[
    str | tuple[str, ...],
    PlainValidator(_ids, json_schema_input_type=str | list[str | int]),
    PlainSerializer(lambda ids: ids),
]


def _one_or_several(kind: Any) -> PlainValidator:
    """Unlike a union, it words an error for the form that was given."""
    one: TypeAdapter[Any] = TypeAdapter(kind)
    several = Annotated[tuple[kind, ...], Field(min_length=1, max_length=100)]
    many: TypeAdapter[Any] = TypeAdapter(several)

    def validate(given: Any) -> Any:
        adapter = many if isinstance(given, list | tuple) else one
        return adapter.validate_python(given)

    return PlainValidator(validate, json_schema_input_type=kind | several)


_AS_IT_IS = PlainSerializer(lambda value: value)
Contexts = Annotated[
    int | tuple[int, ...], _one_or_several(Annotated[Count, Field(ge=2)]), _AS_IT_IS
]
Strides = Annotated[int | tuple[int, ...], _one_or_several(Count), _AS_IT_IS]
Command = Annotated[
    tuple[str, ...], PlainValidator(_command, json_schema_input_type=str | list[str]), _AS_IT_IS
]
FactoryGiven = Annotated[
    str | Callable[..., Any], PlainValidator(_factory, json_schema_input_type=str), _AS_IT_IS
]
Temperature = Annotated[float, Field(ge=0.05, le=20), BeforeValidator(no_bool)]


def _as_variable(given: str) -> str:
    if not given.isidentifier():
        raise ValueError("expected the name of a variable. The secret itself goes in there.")
    return given


Variable = Annotated[Text, AfterValidator(_as_variable)]
