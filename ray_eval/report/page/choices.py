"""Builds what a reader chooses a gate's candidate by: size against KLD, and KLD by position."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_eval.analysis.frontier import (
    Point,
    candidates_of,
    counts_cache,
    frontier,
    groups_of,
    smallest_passing,
)
from ray_eval.core.groups import grouped
from ray_eval.report.blocks import Cell, Table, table
from ray_eval.report.cells import measured, name
from ray_eval.report.formats import (
    MEASURES,
    joined,
    listed,
    measure_of,
    noted,
    one_line,
    short,
    size,
)
from ray_eval.report.labels import (
    SharedParts,
    candidate_label,
    comparison_title,
    marks_of,
    reference_label,
)
from ray_eval.report.page.parts import Chart, Choice, Frontier, Level, Line, Mark, Part
from ray_eval.report.rankings import known_measures
from ray_eval.report.servers import sampled_by_context
from ray_eval.report.stored.gate_runs import GateRun, choice_of
from ray_eval.report.stored.selection import Selection
from ray_eval.report.verdicts import candidate_cell
from ray_eval.store.records import Comparison, Paired

_MOST_LINES = 12
_COLOURS = 8
_LONGEST_LABEL = 30


def has_sizes(gate: GateRun) -> bool:
    return len(gate.comparisons) > 1 and not all(one.is_served for one in gate.comparisons)


def choice_parts(gate: GateRun, selection: Selection) -> Iterator[Part]:
    """Yields the charts of each corpus and protocol. The first has the gate's finding."""
    groups = groups_of(gate.comparisons)
    best = smallest_passing(candidates_of(gate.comparisons, gate.run.gate_groups or 0))
    chosen = best.comparison if best and best.size is not None else None
    finding = choice_of(gate, selection)
    for group in groups:
        points = frontier(group)
        labels = _labels([point.comparison for point in points])
        title = f"Against {short(reference_label(group[0]))} · {short(comparison_title(group[0]))}"
        if finding or (len(group) > 1 and has_sizes(gate)):
            drawn = _frontier(points, labels, chosen, is_one_of_several=len(groups) > 1)
            yield Choice(title, finding, drawn, _notes(points), _table(points, chosen, selection))
        yield from _position_charts(points, labels, title, selection)
        finding = None


def verdict_cell(comparison: Comparison) -> Cell:
    """Names the domains that decided the verdict, or else the measures."""
    checks = [] if comparison.verdict == "pass" else comparison.deciding_checks
    overall = [measure_of(check.measure).title for check in checks if check.domain is None]
    domains = sorted({check.domain for check in checks if check.domain})
    note = f"on {joined(overall)}" if overall else f"in {', '.join(domains)}" if domains else ""
    return name(comparison.verdict or "", note, f"strong verdict {comparison.verdict}")


def _is_same_model(a: Comparison, b: Comparison | None) -> bool:
    return b is not None and a.candidate_number == b.candidate_number


def _labels(comparisons: Sequence[Comparison]) -> list[str]:
    """Shortens the names by what they all share, for the little room beside a mark."""
    names = [one.candidate for one in comparisons]
    if len(set(names)) < len(names):
        names = list(map(candidate_label, comparisons))
    shared = SharedParts(names)
    names = [one_line(shared.shorten(one)) for one in names]
    half = _LONGEST_LABEL // 2
    cut = [re.sub(f"^(.{{{half}}}).{{2,}}(.{{{half}}})$", r"\1…\2", one) for one in names]
    return cut if len(set(cut)) == len(set(names)) else list(map(short, names))


def _limit(comparison: Comparison) -> float | None:
    overall = [check for check in comparison.checks or () if check.domain is None]
    return next((one.limit for one in overall if one.measure in ("kld", "sampled_kld")), None)


def _floor(points: Sequence[Point]) -> float:
    """Returns the least KLD to draw to scale. An exact copy would squeeze the others together."""
    largest = max(point.comparison.either_kld.value or 0 for point in points)
    limit = _limit(points[0].comparison)
    return float(f"1e{math.floor(math.log10(limit or largest or 1)) - 3}")


def _frontier(
    points: Sequence[Point],
    labels: Sequence[str],
    chosen: Comparison | None,
    is_one_of_several: bool,
) -> Frontier | None:
    group = [point.comparison for point in points]
    with_cache = counts_cache(group)
    marks = []
    for (one, total, is_beaten), label in zip(points, labels, strict=True):
        kld, low, high = one.paired.kld
        if not total or kld is None or not math.isfinite(kld):
            continue
        takes = f"{size(total)} of weights"
        if with_cache:
            takes = f"{size(total)} ({size(one.size)} + {size(one.cache_size)} of KV cache)"
        reading = f"{takes}, KLD {measured(one.paired.kld, 'kld')}: {verdict_cell(one)}"
        is_chosen = _is_same_model(one, chosen)
        marks.append(
            Mark(
                name=noted(short(candidate_label(one)), marks_of(one)),
                label=label if is_chosen else label.removesuffix(" cache"),
                reading=reading,
                size=total,
                kld=kld,
                low=low,
                high=high,
                verdict=one.verdict or "",
                is_beaten=is_beaten,
                is_chosen=is_chosen,
            )
        )
    if not marks:
        return None
    x_title = f"weights + KV cache at context {group[0].context:,}" if with_cache else "weights"
    ringed = "smallest that passes" + (" in every chart" if is_one_of_several else "")
    return Frontier(marks, x_title, ringed, _limit(group[0]), _floor(points))


def _notes(points: Sequence[Point]) -> str:
    group = [point.comparison for point in points]
    notes = []
    if not counts_cache(group):
        notes.append("The KV cache is not counted, since it is not known for every candidate.")
    limit = _limit(group[0]) or 0
    if any(one.verdict != "pass" and (one.paired.kld.high or math.inf) <= limit for one in group):
        notes.append("A candidate within the limit on KLD can still miss another limit.")
    if any(point.size is None or point.comparison.paired.kld.value is None for point in points):
        notes.append("A candidate without a size or a KLD is not drawn.")
    return " ".join(notes)


def _table(points: Sequence[Point], chosen: Comparison | None, selection: Selection) -> Table:
    group = [point.comparison for point in points]
    with_cache = counts_cache(group)
    measures = ["kld", "ppl_ratio", "acc_delta" if group[0].is_task else "top1_agreement"]
    measures[1:1] = known_measures(["sampled_kld"], group)
    rows = []
    for one, total, is_beaten in points:
        standing = name("beaten", style="faint tight") if is_beaten else name("", style="tight")
        if _is_same_model(one, chosen):
            standing = name("smallest that passes", style="strong tight is-chosen")
        parts = f"{size(one.size)} + {size(one.cache_size)}" if with_cache and total else ""
        rows.append(
            [
                candidate_cell(one, selection.by_id),
                verdict_cell(one),
                standing,
                Cell(size(total), parts, value=total),
                *(measured(one.estimates[measure], measure) for measure in measures),
            ]
        )
    headers = ["candidate", "verdict", "", "weights + KV cache" if with_cache else "weights"]
    headers += [MEASURES[measure].title for measure in measures]
    return table(headers, rows, names=3)


def _position_charts(
    points: Sequence[Point], labels: Sequence[str], title: str, selection: Selection
) -> Iterator[Chart]:
    """Gives the candidates with the same weights one colour, so that their caches stand out."""
    floor = _floor(points)
    lines = [
        (_weights_of(one, selection), _line(one, label, floor, selection))
        for (one, _, _), label in zip(points, labels, strict=True)
    ]
    drawn = [(weights, line) for weights, line in reversed(lines) if len(line.x) > 1]
    families = [[line for _, line in own] for own in grouped(drawn, lambda pair: pair[0])]
    if not any(y for _, line in drawn for y in line.y):
        return

    note = "A line that rises does more damage with more context. Bars are 95% intervals."
    if any(len(family) > 1 for family in families):
        note += " Lines of one colour have the same weights."
    if any(None in line.y for _, line in drawn):
        note += f" A KLD under {floor:g} is not drawn."
    limit = _limit(points[0].comparison)
    levels = [Level("limit on the mean", limit)] if limit else []
    fitting = min(_MOST_LINES // max(map(len, families)), _COLOURS) or 1
    each = math.ceil(len(families) / math.ceil(len(families) / fitting))
    for first in range(0, len(families), each):
        own_lines = [
            replace(line, colour=colour, dash=dash)
            for colour, family in enumerate(families[first : first + each])
            for dash, line in enumerate(family)
        ]
        yield Chart(
            "KLD by context position",
            own_lines,
            "tokens of context, from",
            "doubling",
            title,
            "log",
            note,
            levels,
            has_bars=True,
        )


def _weights_of(comparison: Comparison, selection: Selection) -> str:
    key = comparison.evaluation_id
    return key if comparison.is_served else selection.by_id[key].revision


def _line(comparison: Comparison, label: str, floor: float, selection: Selection) -> Line:
    if comparison.is_served:
        sampled = sampled_by_context(comparison, selection.store)
        klds = {
            context: own.sampled_kld for context, own in sampled.items() if own.sampled_kld.high
        }
    else:
        rows = selection.rows("comparison_positions", comparison.comparison_id)
        klds = {row["context_from"]: Paired.from_row(row).kld for row in rows}
    return Line(
        noted(label, listed(marks_of(comparison), "sampled KLD" if comparison.is_served else "")),
        x=list(klds),
        y=[kld.value if floor <= (kld.value or 0) < math.inf else None for kld in klds.values()],
        colour=0,
        low=[kld.low for kld in klds.values()],
        high=[kld.high for kld in klds.values()],
    )
