"""Says whether one result replaces another, and which results are ranked together.

A result replaces an older one of the same model name, engine, dtype, options and windows, on the
same selection from the same source. All of that can be read from rows of every format.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.engines import catalog
from ray_eval.spec.engine_options import CATALOG
from ray_eval.store.records import Result

SCORER = ("engine", "dtype", "options")
SAME_TEXT = (("corpus", "source", "selection"), ("corpus", "corpus_fingerprint"))
"""Either makes two corpora one: a file stays itself when it is edited, and when it is moved."""
STRIDE_COLUMNS = (
    "is_default_context",
    "context",
    "stride",
    "max_windows",
    "tokens_left_out",
    "documents",
)
"""The arguments of `default_strides`."""

_SELECTING = ("exclude_ids", "min_chars", "sample", "sample_per_domain", "seed", "domain_from")
_NEUTRAL = ("skip_broken", "revision", "precision", "precision_per_domain")
"""With other values of these, a corpus is still a version of the same one."""
_DRAWING = ("sample", "sample_per_domain", "shots")
_HUB_COMMIT = re.compile(r"^(hf://[^@]*)@\w+")
_RAY_UPLOAD = re.compile(r"^.*/_ray_pkg_\w+/(?:source-\d+/)?")  # a new folder for each submission


def source_of(result: Result) -> str:
    """Returns where its text comes from, and how that is read. An edit leaves this as it was."""
    return _source(result.corpus_source, result.text_field, result.corpus_options)


def reading_of(result: Result) -> str:
    """Returns the keys that turn a record into a document, as JSON."""
    return _reading(result.text_field, result.corpus_options)


def selection_of(result: Result) -> str:
    """Returns the keys that choose and group its documents, as JSON."""
    fields = result.id_field, result.domain_field, result.max_documents
    return _selection(*fields, result.corpus_options)


def scorer_of(result: Result) -> tuple[str, str, str]:
    """Returns its engine, its dtype, and the options that can change a number."""
    return result.engine, result.dtype, _options(result.engine, result.engine_options)


def slot_of(result: Result) -> tuple[object, ...]:
    """Returns what a newer version of it would share with it."""
    text = result.corpus, source_of(result), selection_of(result)
    return result.model, *text, *result.windowing, *scorer_of(result)


def kind_of(result: Result) -> str:
    """Returns a hash of its text and how that was scored. A curve holds only one kind."""
    text = result.corpus_fingerprint, result.tokenizer_fingerprint, bool(result.outdated)
    return digest([text, scorer_of(result)])[:8]


def are_at_default_contexts(a: Result, b: Result) -> bool:
    """Says whether two are compared whatever their contexts, because nobody asked for one."""
    a_strides, b_strides = (
        default_strides(*(getattr(one, name) for name in STRIDE_COLUMNS)) for one in (a, b)
    )
    return a.protocol == b.protocol and bool(a_strides & b_strides)


def default_strides(
    is_default_context: bool | None,
    context: int,
    stride: int | None,
    max_windows: int | None,
    tokens_left_out: int,
    documents: int,
) -> set[int | None]:
    """Returns the strides that give a result when no context is asked for. None is the default.

    There are none where text is left out, since the context then decides which text is scored.
    """
    if not is_default_context or max_windows or tokens_left_out > documents:
        return set()
    return {stride, None} if stride == context // 2 else {stride}


def with_identity(results: pl.DataFrame) -> pl.DataFrame:
    """Adds the columns `source`, `selection` and `options`."""
    fields = "id_field", "domain_field", "max_documents"
    return results.with_columns(
        source=_for_each(results, _source, "corpus_source", "text_field", "corpus_options"),
        selection=_for_each(results, _selection, *fields, "corpus_options"),
        options=_for_each(results, _options, "engine", "engine_options"),
    )


def _source(location: str | None, text_field: str | None, corpus_options: str | None) -> str:
    place = _RAY_UPLOAD.sub("", _HUB_COMMIT.sub(r"\1", location or ""))
    return place + _reading(text_field, corpus_options)


def _reading(text_field: str | None, corpus_options: str | None) -> str:
    options = json.loads(corpus_options or "{}")
    reading = {key: options[key] for key in options.keys() - {*_SELECTING, *_NEUTRAL}}
    if options.get("shots"):
        reading["seed"] = options.get("seed")  # it draws the examples in each prompt
    return json.dumps([text_field, reading], sort_keys=True)


def _selection(
    id_field: str | None,
    domain_field: str | None,
    max_documents: int | None,
    corpus_options: str | None,
) -> str:
    options = json.loads(corpus_options or "{}")
    if not options.keys() & _DRAWING:
        options.pop("seed", None)  # format 2 recorded a seed that drew nothing
    keys = {"id_field": id_field, "domain_field": domain_field, "max_documents": max_documents}
    keys |= {key: options.get(key) for key in _SELECTING}
    return json.dumps({key: value for key, value in keys.items() if value}, sort_keys=True)


def _options(engine: str, engine_options: str | None) -> str:
    options = json.loads(engine_options or "{}")
    if options and engine in CATALOG:
        options = catalog.named(engine).significant_options(options)
    return json.dumps(options, sort_keys=True)


def _for_each(rows: pl.DataFrame, function: Callable[..., str], *columns: str) -> pl.Series:
    """Calls the function once for each distinct choice of these columns."""
    arguments: list[tuple[Any, ...]] = rows.select(columns).rows()
    values = {distinct: function(*distinct) for distinct in set(arguments)}
    return pl.Series([values[own] for own in arguments], dtype=pl.String)
