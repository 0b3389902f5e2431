"""Measures by the byte, character and word say nothing where the tokenizer has lost text."""

import re
from collections.abc import Mapping
from typing import Any

import polars as pl

_BY_TEXT = re.compile(r"(.*_)?(bpb|bpc|word_ppl)(_.*)?|compressed_bytes|description_bytes")


def withheld(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None if _BY_TEXT.fullmatch(name) else value for name, value in row.items()}


def withheld_in(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(**dict.fromkeys(filter(_BY_TEXT.fullmatch, table.columns)))
