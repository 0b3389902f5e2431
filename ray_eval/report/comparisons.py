"""Reports what `compare` found."""

from collections.abc import Iterator, Sequence

from ray_eval.analysis.compare import Compared, MovedDocument, PairedMember
from ray_eval.report import cells
from ray_eval.report.blocks import (
    Block,
    Cell,
    Heading,
    Remark,
    Table,
    quote,
    shortened,
    table,
)
from ray_eval.report.explanations import turn_parts_report
from ray_eval.report.findings import comparison_finding
from ray_eval.report.formats import (
    MEASURES,
    count,
    noted,
    number,
    score_text,
    short_id,
)
from ray_eval.report.labels import candidate_label, comparison_title, marks_of, reference_label
from ray_eval.report.metrics import paired_metrics_table
from ray_eval.report.questions import flips_report
from ray_eval.report.seeds import runs_table
from ray_eval.report.tokens import gains_report
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.records import UNKNOWN, Comparison, Paired, PairedDomain
from ray_eval.store.store import Store

_MOST_DOMAINS = 12


def compare_report(comparisons: Sequence[Compared], store: Store) -> Iterator[Block]:
    for comparison in comparisons:
        label = candidate_label(comparison)
        candidate = noted(label, marks_of(comparison))
        reference = reference_label(comparison)
        title = comparison_title(comparison)
        if comparison.suite:
            title = f"the suite {title}"
        is_one_step = comparison.step is not None and comparison.step == comparison.reference_step
        if comparison.is_of_recipes and is_one_step:
            title += f" · step {comparison.step:,}"
        yield Heading(f"{candidate} against {reference} · {title}")
        yield comparison_finding(comparison, reference, label)
        if comparison.is_of_recipes:
            yield runs_table(comparison)
        if comparison.members:
            yield from _members(comparison, comparison.members)
            yield from (Remark(quote(note)) for note in comparison.notes)
            continue
        if not comparison.is_of_recipes:
            yield _levels(comparison)
        yield measures_table(comparison)
        yield from filter(None, [paired_metrics_table(comparison)])
        yield from turn_parts_report(comparison)
        if comparison.flipped is not None:
            yield from flips_report(comparison, comparison.flipped)
        measures = ["ppl_ratio", "bpb_delta"] if comparison.paired.tokens else ["bpb_delta"]
        yield from domains_report(comparison.domains, measures)
        if comparison.moved_most and not comparison.is_task:
            yield _moved(comparison.moved_most)
            yield from gains_report(comparison, store)
        yield from interval_remarks([comparison])
        if comparison.is_of_recipes:
            yield Remark("They also allow for the luck of the runs.")
        for note in comparison.notes:
            yield Remark(quote(note))


def measures_table(comparison: Comparison) -> Table:
    estimates = comparison.estimates
    rows: list[list[str | Cell]] = [
        [measure.title, cells.measured(estimates[name], name)]
        for name, measure in MEASURES.items()
        if estimates.get(name, UNKNOWN).value is not None
    ]
    return table(["measure", "estimate (95% interval)"], rows)


def _levels(comparison: Compared) -> Table:
    paired = comparison.paired
    reference = [
        reference_label(comparison),
        short_id(comparison.reference_id),
        number(paired.reference_ppl, 3),
        number(paired.reference_bpb, 5),
        number(comparison.reference_bytes_per_token, 2),
    ]
    candidate = [
        candidate_label(comparison),
        short_id(comparison.evaluation_id),
        number(paired.ppl, 3),
        number(paired.bpb, 5),
        number(comparison.bytes_per_token, 2),
    ]
    headers = "model", "id", "perplexity", "bits/byte", "bytes/token"
    return table(headers, [reference, candidate], names=2)


def _members(comparison: Compared, members: Sequence[PairedMember]) -> Iterator[Block]:
    def row(name: str, scored: Compared | PairedMember) -> list[str | Cell]:
        levels = [score_text(score, False) for score in (scored.reference_score, scored.score)]
        return [name, *levels, cells.measured(scored.score_delta, comparison.score_measure)]

    rows = []
    for member in members:
        name = noted(member.corpus, "norm" if member.measure == "acc_norm" else "")
        rows.append(row(f"{name} *" if member.is_flagged else name, member))
    title = "score" if comparison.is_task else "bits/byte"
    headers = "member", f"{title} of A", "of B", "change (95% interval)"
    yield table(headers, [*rows, row("mean", comparison)])
    remark = "A * marks a member that changed significantly, after Holm's correction."
    if comparison.is_above_chance:
        remark = f"A score is (accuracy − chance) / (1 − chance). {remark}"
    yield Remark(remark)


def domains_report(domains: Sequence[PairedDomain], measures: Sequence[str]) -> Iterator[Block]:
    """Lists the domains that changed significantly first, and then the largest."""
    if len(domains) < 2:
        return
    parts = []
    for domain in sorted(domains, key=lambda one: (not one.is_flagged, -one.paired.bytes)):
        name = domain.domain or NO_DOMAIN
        parts.append((f"{name} *" if domain.is_flagged else name, domain.paired))
    yield shortened(breakdown_table("domain", parts, measures), _MOST_DOMAINS)
    yield Remark("A * marks a domain whose loss changed significantly, after Holm's correction.")


def breakdown_table(header: str, parts: list[tuple[str, Paired]], measures: Sequence[str]) -> Table:
    rows: list[list[str | Cell]] = [
        [name, *(cells.measured(paired.estimates[measure], measure) for measure in measures)]
        for name, paired in parts
    ]
    headers = [header, *(MEASURES[measure].title for measure in measures)]
    return table(headers, rows, folding=tuple(range(len(headers))))


def _moved(documents: Sequence[MovedDocument]) -> Table:
    rows = [
        [
            document.document_id,
            document.domain or "",
            count(document.bytes),
            number(document.reference_bpb, 4),
            number(document.bpb, 4),
            number(document.bits_delta, 1, "+"),
        ]
        for document in documents
    ]
    headers = "documents that moved most", "domain", "bytes", "bits/byte", "now", "bits"
    return table(headers, rows, names=2, folding=(0, 1))


def interval_remarks(comparisons: Sequence[Comparison]) -> Iterator[Remark]:
    paired = comparisons[0].paired
    if paired.p_value is None and paired.ppl_ratio.low is None:
        yield Remark("There is too little text for an interval.")
    elif any(comparison.is_sample for comparison in comparisons):
        yield Remark(
            "A sample's differences are estimated from the documents that both models scored. "
            "Intervals are paired by document, and include the error from sampling."
        )
    elif paired.cluster_unit == "document":
        yield Remark(f"Intervals are paired by document ({paired.clusters:,}).")
    else:
        yield Remark(f"Intervals are paired over {paired.clusters} blocks of this text alone.")
