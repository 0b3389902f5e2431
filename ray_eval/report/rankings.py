"""Sets a gate's candidates side by side: by KLD, by context and by size."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ray_eval.analysis.frontier import counts_cache, frontier
from ray_eval.report import cells
from ray_eval.report.blocks import Block, Cell, Heading, Remark, quote, table
from ray_eval.report.formats import count, joined, listed, noted, number, short, size, span
from ray_eval.report.labels import (
    SharedParts,
    candidate_settings,
    comparison_title,
    marks_of,
    reference_label,
)
from ray_eval.store.records import Comparison, Paired
from ray_eval.store.store import Store

_MEASURES = {
    "ppl_ratio": "ppl ratio",
    "kld": "KLD",
    "sampled_kld": "sampled KLD",
    "top1_agreement": "top-1",
    "rms_dp": "RMS Δp",
}
_MOST_CONTEXTS = 5


class Labels:
    """Leaves out of the candidates' names and settings what they all share, to save width."""

    def __init__(self, candidates: Sequence[Comparison]) -> None:
        names = [one.candidate for one in candidates]
        settings = {candidate_settings(one) for one in candidates}
        self.shared = SharedParts(names)
        self.settings = settings.pop() if len(names) > 1 and len(settings) == 1 else ""

    def of(self, comparison: Comparison) -> str:
        if comparison.is_noise_floor:
            return noted("the reference again (noise floor)", marks_of(comparison))
        name = self.shared.shorten(comparison.candidate)
        settings = "" if self.settings else candidate_settings(comparison)
        return noted(short(name), listed(marks_of(comparison), settings))

    def remarks(self) -> Iterator[str]:
        left_out = [quote(short(part)) for part in (self.shared.start, self.shared.ending) if part]
        if left_out:
            yield f"The names leave out {joined(left_out)}."
        if self.settings:
            yield f"All candidates differ from the reference in: {quote(self.settings)}."


def ranking_report(group: Sequence[Comparison], store: Store) -> Iterator[Block]:
    """Takes the comparisons with one reference on one corpus, in the order of their ranks."""
    candidates = [one for one in group if not one.is_noise_floor]
    labels = Labels(candidates)
    largest = max(group, key=lambda comparison: comparison.paired.tokens or 0)
    yield Heading(f"Against {reference_label(largest)} · {comparison_title(largest)}")
    yield from map(Remark, labels.remarks())
    has_choice = len(candidates) > 1
    loaded = [one for one in candidates if not one.is_served]
    yield from _by_kld(group, labels, with_size=bool(loaded) and not has_choice)
    if largest.has_results:
        yield _about_reference(largest)
    if any(one.sampled.sampled_tokens for one in group):
        yield Remark(
            "A sampled KLD is KL(server ‖ reference), estimated from the tokens that the server "
            "generated. Its interval is clustered by prompt."
        )
    if any(comparison.tied_with for comparison in group):
        yield Remark("A rank after = is one whose KLD is not significantly different.")
    if len(loaded) > 1:
        yield from _by_contexts(loaded, labels, store)
        yield from _by_size(loaded, labels)


def by_context(comparison: Comparison, store: Store) -> dict[str, Paired]:
    """Returns its measures by how many tokens came before, under labels such as 64–127."""
    rows = store.rows("comparison_positions", comparison.comparison_id)
    return {span(row["context_from"], row["context_to"] - 1): Paired.from_row(row) for row in rows}


def known_measures(measures: Iterable[str], group: Sequence[Comparison]) -> list[str]:
    """Keeps those that at least one of the comparisons has."""
    return [
        name for name in measures if any(one.estimates[name].value is not None for one in group)
    ]


def _by_kld(group: Sequence[Comparison], labels: Labels, with_size: bool) -> Iterator[Block]:
    measures = known_measures(_MEASURES, group)
    rows = [
        [
            _rank(one),
            labels.of(one),
            *([size(one.size)] if with_size else []),
            *(cells.measured(one.estimates[measure], measure).text for measure in measures),
            one.verdict or "–",
        ]
        for one in group
    ]
    titles = [_MEASURES[measure] for measure in measures]
    headers = ["rank", "candidate", *(["size"] if with_size else []), *titles, "verdict"]
    yield table(headers, rows, names=2, folding=(1,))


def _rank(comparison: Comparison) -> str:
    """Returns a text such as "2 =1 =3", with a longer run of ties as "=3–6"."""
    words = [str(comparison.rank or "")]
    ties = enumerate(comparison.tied_with or ())
    for _, run in itertools.groupby(ties, key=lambda tie: tie[1] - tie[0]):
        ranks = [rank for _, rank in run]
        words += [span(ranks[0], ranks[-1])] if len(ranks) > 2 else map(str, ranks)
    return " =".join(words)


def _about_reference(largest: Comparison) -> Remark:
    text = f"{count(largest.paired.tokens)} tokens"
    if largest.is_sample:
        text = f"a sample of {text}"
    takes = f"takes {size(largest.reference_size)}"
    if largest.reference_size is None:
        takes = "is of unknown size"
    if largest.turn_parts:
        return Remark(
            f"The comparison is on {text} that the assistant emits. The reference {takes}."
        )
    ppl = number(largest.paired.reference_ppl, 3)
    return Remark(f"The reference has a perplexity of {ppl} on {text}, and {takes}.")


def _by_contexts(candidates: Sequence[Comparison], labels: Labels, store: Store) -> Iterator[Block]:
    """Shows the longest contexts. In the order of their names, one file's caches are together."""
    ordered = sorted(candidates, key=lambda one: one.candidate)
    measured = [by_context(one, store) for one in ordered]
    fullest = max(measured, key=len)
    contexts = list(fullest)[-_MOST_CONTEXTS:]
    if len(contexts) < 2:
        return
    rows = [
        [labels.of(one), *(_brief(own[c].kld.value) if c in own else "–" for c in contexts)]
        for one, own in zip(ordered, measured, strict=True)
    ]
    yield Heading("KLD by the tokens of context")
    yield table(["candidate", *contexts], rows)


def _by_size(candidates: Sequence[Comparison], labels: Labels) -> Iterator[Block]:
    points = frontier(candidates)
    with_cache = counts_cache(candidates)
    unit, write = _in_one_unit(max(point.size or 0 for point in points))
    rows: list[list[str | Cell]] = []
    for one, total, is_beaten in points:
        sizes = [one.size, one.cache_size, total] if with_cache else [total]
        kld = cells.with_interval(one.paired.kld, _brief)
        name = f"{labels.of(one)} ×" if is_beaten else labels.of(one)
        rows.append([name, *map(write, sizes), kld, one.verdict or "–"])
    headers = ["weights", "cache", "total"] if with_cache else ["weights"]
    yield Heading(f"Size in {unit} against KLD")
    yield table(["candidate", *headers, "KLD (95% interval)", "verdict"], rows)
    if with_cache:
        yield Remark(f"The KV cache is that of one sequence of {candidates[0].context:,} tokens.")
    else:
        yield Remark("The KV cache is not counted, since it is not known for every candidate.")
    if any(point.is_beaten for point in points):
        yield Remark("A × marks a candidate that another beats on both size and KLD.")


def _in_one_unit(largest: int) -> tuple[str, Callable[[int | None], str]]:
    """Returns the unit of the largest size, and what writes any size to its fourth digit."""
    power, digits = divmod(len(str(largest)) - 1, 3)

    def write(amount: int | None) -> str:
        return "–" if amount is None else f"{amount / 1000**power:.{3 - digits}f}"

    return size(largest).split()[1], write


def _brief(kld: float | None) -> str:
    return number(kld, 4) if kld is None or kld >= 0.001 or not kld else f"{kld:.1e}"
