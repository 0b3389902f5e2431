"""Names results and comparisons, with what sets each apart."""

import json
import os
import re
from collections.abc import Mapping, Sequence

from ray_eval.engines import catalog
from ray_eval.report.formats import listed, noted, sample_mark
from ray_eval.store.records import Comparison, Result, Scored, ViewedResult, protocol_label

ResultsById = Mapping[str, Result]

_SHORT_NAME = 20
_GGUF = ".gguf"
# Up to the end of a folder's name, or of a word that is not followed by the file's ending.
_WHOLE_WORDS = re.compile(r".*(?:[/-]|\.(?=[A-Z]))")


class SharedParts:
    """Holds the start and the file ending that several long names share, to leave them out."""

    def __init__(self, names: Sequence[str]) -> None:
        shared = os.path.commonprefix([name[:-1] for name in names])  # noqa: RUF071 (they are names)
        start = _WHOLE_WORDS.match(shared)
        is_long = len(names) > 1 and max(map(len, names)) > _SHORT_NAME
        self.start = start[0] if start and is_long else ""
        self.ending = _GGUF if is_long and all(_GGUF in name for name in names) else ""

    def shorten(self, name: str) -> str:
        name = name.removeprefix(self.start)
        return "".join(name.rsplit(self.ending, 1)) if self.ending else name


_HAS_MARK = re.compile("cache_type_|kv_cache_dtype|quantization$")


def marks_of(record: Scored, result: Result | None = None) -> str:
    """Returns what must stand beside a name, so that its figures are not taken for more.

    A comparison or a change is given with the result that it is about, where that is known.
    """
    if isinstance(record, Result):
        result = record
    marks = [sample_mark(record.share_scored)]
    if result and not isinstance(record, Comparison):  # which has it among its settings
        marks.insert(0, cache_mark(result.model, result.engine, result.engine_options))
    if isinstance(result, ViewedResult) and result.is_earlier_text:
        marks.append("earlier text")
    if result and result.outdated:
        marks.append("outdated")
    return listed(*marks)


def outdated_mark(evaluation_id: str, stored: ResultsById) -> str:
    return "outdated" if evaluation_id in stored and stored[evaluation_id].outdated else ""


def marked(result: Result) -> str:
    return noted(result.model, marks_of(result))


def engine_label(engine: str, dtype: str) -> str:
    return " ".join(filter(None, [engine, _own_dtype(engine, dtype)]))


def candidate_settings(comparison: Comparison) -> str:
    """Lists the settings in which the candidate was run differently from the reference."""
    engine = comparison.engine
    reference_dtype = _own_dtype(comparison.reference_engine, comparison.reference_dtype)
    quantization = None if catalog.of_result(engine).keeps_file_types else comparison.quantization
    settings = [
        ("", engine, comparison.reference_engine),
        ("", _own_dtype(engine, comparison.dtype), reference_dtype),
        ("", quantization, comparison.reference_quantization),
        ("", comparison.protocol, comparison.reference_protocol),
        ("context ", comparison.context, comparison.reference_context),
        ("stride ", comparison.stride, comparison.reference_stride),
    ]
    unlike = [f"{label}{own}" for label, own, other in settings if own and own != other]
    cache = cache_mark(comparison.candidate, engine, comparison.engine_options)
    return listed(*unlike, cache, *_unlike_options(comparison))


def candidate_label(comparison: Comparison) -> str:
    return noted(comparison.candidate, candidate_settings(comparison))


def reference_label(comparison: Comparison) -> str:
    name = comparison.reference
    options = comparison.reference_engine_options
    return noted(name, cache_mark(name, comparison.reference_engine, options))


def comparison_title(comparison: Comparison) -> str:
    """Names the corpus, and the protocol of the reference."""
    protocol = protocol_label(
        comparison.reference_protocol,
        context=comparison.reference_context,
        stride=comparison.reference_stride,
    )
    return f"{comparison.corpus} · {protocol}"


def cache_mark(name: str, engine: str, engine_options: str | None) -> str:
    """Names a KV cache that is not the engine's default, unless the model's name does."""
    kind = catalog.of_result(engine).cache_name(json.loads(engine_options or "{}"))
    mark = f"{kind} cache"
    return "" if not kind or name.endswith(mark) else mark


def _unlike_options(comparison: Comparison) -> list[str]:
    """Lists the options that can change the number, but not those that have a mark of their own."""
    significant = catalog.of_result(comparison.engine).significant_options
    own = significant(json.loads(comparison.engine_options or "{}"))
    of_reference = {}
    if comparison.reference_engine == comparison.engine:
        of_reference = significant(json.loads(comparison.reference_engine_options or "{}"))
    return [
        f"{key} {own.get(key, 'default')}"
        for key in own | of_reference
        if own.get(key) != of_reference.get(key) and not _HAS_MARK.match(key)
    ]


def _own_dtype(engine: str, dtype: str) -> str:
    """On llama.cpp the weights keep their file's types, so the dtype says nothing about them."""
    return "" if catalog.of_result(engine).keeps_file_types else dtype
