"""Reports what `compare` and `gate` found."""

from collections.abc import Iterator, Sequence

from ray_eval.analysis.compare import Compared, MovedDocument, PairedMember
from ray_eval.analysis.frontier import groups_of
from ray_eval.analysis.gate import domains_of, overall_verdict, questions_in
from ray_eval.analysis.pairing import flipped_questions
from ray_eval.report import cells
from ray_eval.report.blocks import (
    Block,
    Cell,
    Finding,
    Heading,
    Remark,
    Table,
    quote,
    shortened,
    table,
)
from ray_eval.report.explanations import turn_parts_report
from ray_eval.report.findings import comparison_finding, gate_finding
from ray_eval.report.formats import (
    MEASURES,
    count,
    noted,
    number,
    score_text,
    short_id,
    small,
)
from ray_eval.report.labels import candidate_label, comparison_title, marks_of, reference_label
from ray_eval.report.metrics import paired_metrics_table
from ray_eval.report.questions import flips_report
from ray_eval.report.rankings import by_context, ranking_report
from ray_eval.report.seeds import runs_table
from ray_eval.report.servers import server_tables
from ray_eval.report.tokens import gains_report, worst_tokens_table
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.records import UNKNOWN, Comparison, Paired, PairedDomain
from ray_eval.store.store import Store

_MOST_DOMAINS = 12
_GATE_MEASURES = ("ppl_ratio", "kld", "top1_agreement")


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
        has_domains = len(comparison.domains) > 1
        if has_domains:
            measures = ["ppl_ratio", "bpb_delta"] if comparison.paired.tokens else ["bpb_delta"]
            yield _domains(comparison.domains, measures)
        if comparison.moved_most and not comparison.is_task:
            yield _moved(comparison.moved_most)
            yield from gains_report(comparison, store)
        yield from _remarks([comparison], has_domains, comparison.is_of_recipes)
        for note in comparison.notes:
            yield Remark(quote(note))


def gate_report(
    comparisons: Sequence[Comparison],
    store: Store,
    has_failures: bool,
    verdict_first: bool,
    choice: Finding | None = None,
) -> list[Block]:
    """Puts the answer last for a terminal, which shows the end, and first for a document."""
    details: list[Block] = []
    rankings: list[Block] = []
    for group in groups_of(comparisons):
        has_domains = False
        for comparison in group:
            domains = domains_of(comparison.comparison_id, store)
            has_domains |= len(domains) > 1 and not comparison.is_served
            if not comparison.is_noise_floor:
                details += _candidate(comparison, domains, store)
        rankings += ranking_report(group, store)
        on_corpus = [one for one in group if one.has_results]
        if on_corpus:
            rankings += _remarks(on_corpus, has_domains)
    verdict = "none, since not all was scored" if has_failures else overall_verdict(comparisons)
    answer: list[Block] = [Heading(f"Verdict: {verdict}"), *filter(None, [choice])]
    return [*answer, *rankings, *details] if verdict_first else [*details, *rankings, *answer]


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


def _candidate(
    comparison: Comparison, domains: Sequence[PairedDomain], store: Store
) -> Iterator[Block]:
    yield gate_finding(comparison, {})
    yield measures_table(comparison)
    yield from filter(None, [paired_metrics_table(comparison)])
    yield from turn_parts_report(comparison)
    if comparison.is_task and comparison.has_results:
        yield from flips_report(comparison, flipped_questions(questions_in(comparison, store)))
    if comparison.is_served:
        yield from server_tables(comparison, store)
        return
    tail = comparison.kld_median, comparison.kld_p99, comparison.kld_p999, comparison.kld_max
    yield table(["", "median", "99%", "99.9%", "maximum"], [["KLD of a token", *map(small, tail)]])
    if len(domains) > 1:
        yield _domains(domains, _GATE_MEASURES)

    positions = by_context(comparison, store)
    yield _breakdown("context", list(positions.items()), _GATE_MEASURES)
    tokens = worst_tokens_table(store.read_table("worst_tokens", comparison.comparison_id))
    if tokens.rows:
        yield tokens


def _domains(domains: Sequence[PairedDomain], measures: Sequence[str]) -> Table:
    """Lists the domains that changed significantly first, and then the largest."""
    parts = []
    for domain in sorted(domains, key=lambda one: (not one.is_flagged, -one.paired.bytes)):
        name = domain.domain or NO_DOMAIN
        parts.append((f"{name} *" if domain.is_flagged else name, domain.paired))
    return shortened(_breakdown("domain", parts, measures), _MOST_DOMAINS)


def _breakdown(header: str, parts: list[tuple[str, Paired]], measures: Sequence[str]) -> Table:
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


def _remarks(
    comparisons: Sequence[Comparison], has_domains: bool, are_recipes: bool = False
) -> Iterator[Remark]:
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
    if are_recipes:
        yield Remark("They also allow for the luck of the runs.")
    if has_domains:
        yield Remark(
            "A * marks a domain whose loss changed significantly, after Holm's correction."
        )
