"""Makes the cells of tables from records, with their links into the page."""

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlencode

from ray_eval.core.fingerprints import digest
from ray_eval.report.blocks import Cell
from ray_eval.report.formats import listed, measure_of, number, percent, short
from ray_eval.report.labels import marks_of
from ray_eval.store.columns import Interval
from ray_eval.store.records import Change, Comparison, Result


def name(text: str, note: str = "", style: str = "", link: str = "") -> Cell:
    return Cell(short(text), short(note), is_name=True, style=style, link=link)


def model(result: Result, note: str = "") -> Cell:
    """Names the model, with its marks and a link to its own view."""
    key = key_of(result.evaluation_id, result.model, result.corpus)
    return name(result.model, listed(marks_of(result), note), link=link_to_result(key))


def figure(value: float | None, digits: int, style: str = "") -> Cell:
    return Cell(number(value, digits), style=style, value=value)


def counted(count: int | None) -> Cell:
    return Cell("–" if count is None else f"{count:,}", value=count)


def with_interval(estimate: Interval, write: Callable[[float], str], style: str = "") -> Cell:
    value, low, high = estimate
    if value is None:
        return Cell("–", style=style)
    cell = Cell(write(value), style=style, value=value)
    if low is None or high is None:
        return cell
    if write is percent and high - low > 0.01:  # more digits would say nothing of so wide a one
        return replace(cell, ends=(f"{low:.2%}", f"{high:.2%}"))
    return replace(cell, ends=(write(low), write(high)))


def measured(estimate: Interval, measure: str) -> Cell:
    """Writes one of a comparison's `MEASURES`."""
    return with_interval(estimate, measure_of(measure).write)


def key_of(evaluation_id: str, model_name: str, corpus: str) -> str:
    """Returns the key by which the page finds a row of `results`."""
    return f"{evaluation_id}-{digest((model_name, corpus))[:4]}"


def link(**choices: object) -> str:
    return f"#{urlencode(choices)}"


def link_to_result(key: str, **choices: object) -> str:
    return link(view="model", result=key, **choices)


def link_to_pair(pair: Change | Comparison) -> str:
    """Returns none for a suite, since the page compares results on one corpus."""
    if isinstance(pair, Change) and pair.suite:
        return ""
    candidate = pair.model if isinstance(pair, Change) else pair.candidate
    return link(
        view="compare",
        a=key_of(pair.reference_id, pair.reference, pair.corpus),
        b=key_of(pair.evaluation_id, candidate, pair.corpus),
    )
