"""Names results and comparisons, with what sets each apart."""

from ray_eval.report.formats import listed, noted, sample_mark
from ray_eval.store.records import Comparison, Result, Scored, ViewedResult, protocol_label


def marks_of(record: Scored, result: Result | None = None) -> str:
    """Returns what must stand beside a name, so that its figures are not taken for more.

    A comparison or a change is given with the result that it is about, where that is known.
    """
    if isinstance(record, Result):
        result = record
    marks = [sample_mark(record.share_scored)]
    if isinstance(result, ViewedResult) and result.is_earlier_text:
        marks.append("earlier text")
    if result and result.outdated:
        marks.append("outdated")
    return listed(*marks)


def marked(result: Result) -> str:
    return noted(result.model, marks_of(result))


def candidate_settings(comparison: Comparison) -> str:
    """Lists the settings in which the candidate was run differently from the reference."""
    settings = [
        ("", comparison.engine, comparison.reference_engine),
        ("", comparison.dtype, comparison.reference_dtype),
        ("", comparison.quantization, comparison.reference_quantization),
        ("", comparison.protocol, comparison.reference_protocol),
        ("context ", comparison.context, comparison.reference_context),
        ("stride ", comparison.stride, comparison.reference_stride),
    ]
    return ", ".join(f"{label}{own}" for label, own, other in settings if own and own != other)


def candidate_label(comparison: Comparison) -> str:
    return noted(comparison.candidate, candidate_settings(comparison))


def comparison_title(comparison: Comparison) -> str:
    """Names the corpus, and the protocol of the reference."""
    protocol = protocol_label(
        comparison.reference_protocol,
        context=comparison.reference_context,
        stride=comparison.reference_stride,
    )
    return f"{comparison.corpus} · {protocol}"
