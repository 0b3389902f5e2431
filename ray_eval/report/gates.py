"""Reports a gate: every candidate's verdict first, and then all that lies behind them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_eval.analysis.frontier import UNSCORED, Candidate, candidates_of, counts_cache, groups_of
from ray_eval.analysis.gate import domains_of, questions_in
from ray_eval.analysis.pairing import flipped_questions
from ray_eval.measures.divergence.verdicts import GATE_VERDICTS, worst
from ray_eval.report import cells
from ray_eval.report.blocks import (
    Block,
    Cell,
    Finding,
    Opening,
    Remark,
    Table,
    quote,
    shortened,
    table,
    without_empty_columns,
)
from ray_eval.report.comparisons import (
    breakdown_table,
    domains_report,
    interval_remarks,
    measures_table,
)
from ray_eval.report.explanations import turn_parts_report
from ray_eval.report.formats import noted, short, size, small, some
from ray_eval.report.labels import candidate_label, comparison_title, marks_of, reference_label
from ray_eval.report.metrics import paired_metrics_table
from ray_eval.report.questions import flips_report
from ray_eval.report.rankings import Labels, by_context, ranking_report
from ray_eval.report.servers import server_tables
from ray_eval.report.tokens import worst_tokens_table
from ray_eval.report.verdicts import (
    brief_reason,
    candidate_cell,
    checks_table,
    checks_to_show,
    gate_finding,
    notes_on,
    reason_for,
)
from ray_eval.store.records import Comparison, Run
from ray_eval.store.store import Store

KLD_MEANS = (
    "KLD is how far a candidate's next-token probabilities are from the reference's, in nats a "
    "token: 0 means the same."
)
MEASURES_MEAN = (
    f"{KLD_MEANS} RMS Δp is the typical change in the probability of the token that came next."
)

_MEASURES = ("ppl_ratio", "kld", "top1_agreement")
_MOST_CHECKS = 10
_VERBS = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}


def gate_opening(
    comparisons: Sequence[Comparison], run: Run, choice: Finding | None, store: Store
) -> Opening:
    """Takes the comparisons of one run, and its answer to which candidate to ship."""
    judged = [one for one in comparisons if not one.is_noise_floor]
    candidates = candidates_of(comparisons, run.gate_groups or 0)
    if not judged:
        return Opening(["The gate has no verdict."], "fail")
    verdicts = [one.verdict for one in candidates] + [UNSCORED] * len(run.unscored or ())
    notes = dict.fromkeys(note for one in judged for note in notes_on(one))
    if len(judged) == len(verdicts) == 1 and UNSCORED not in verdicts:
        (only,) = judged
        name = quote(noted(candidate_label(only), marks_of(only)))
        verdict = f"{name} {_VERBS[verdicts[0]]} {_against(judged)}."
        checks = checks_to_show(only)
        figure = replace(shortened(checks_table(checks), _MOST_CHECKS), note=KLD_MEANS)
        return Opening(
            [verdict, *reason_for(only, store), *notes], verdicts[0], figure if checks else None
        )

    tone = worst(verdicts)
    if choice and "pass" in verdicts:
        tone = "pass"
    elif UNSCORED in verdicts:
        tone = "fail"
    sentences = choice.sentences if choice else [_tally(verdicts, judged[0])]
    figure = _verdicts_table(candidates, comparisons, run, store)
    return Opening([*sentences, *notes], tone, figure)


def gate_report(comparisons: Sequence[Comparison], store: Store) -> Iterator[Block]:
    """Gives the rankings, and then each candidate's tables."""
    yield from rankings_report(comparisons, store)
    for comparison in comparisons:
        if not comparison.is_noise_floor:
            yield from candidate_report(comparison, store)


def rankings_report(comparisons: Sequence[Comparison], store: Store) -> Iterator[Block]:
    for group in groups_of(comparisons):
        yield from ranking_report(group, store)
        on_corpus = [one for one in group if one.has_results]
        if on_corpus:
            yield from interval_remarks(on_corpus)
    if comparisons:
        yield Remark(MEASURES_MEAN)


def candidate_report(comparison: Comparison, store: Store) -> Iterator[Block]:
    yield gate_finding(comparison, {}, store)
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
    yield from domains_report(domains_of(comparison.comparison_id, store), _MEASURES)
    yield breakdown_table("context", list(by_context(comparison, store).items()), _MEASURES)
    tokens = worst_tokens_table(store.read_table("worst_tokens", comparison.comparison_id))
    if tokens.rows:
        yield tokens


def _tally(verdicts: Sequence[str], first: Comparison) -> str:
    if len(verdicts) == 1:
        verb = _VERBS.get(verdicts[0], "has no verdict, since not all was scored")
        return f"{quote(candidate_label(first))} {verb}."
    passing = verdicts.count("pass")
    if passing == len(verdicts):
        return "Every candidate passes."
    if not passing:
        return "No candidate passes."
    return (
        f"Only {passing:,} of {len(verdicts):,} candidates {'passes' if passing == 1 else 'pass'}."
    )


def _against(judged: Sequence[Comparison]) -> str:
    corpora = [quote(short(corpus)) for corpus in dict.fromkeys(one.corpus for one in judged)]
    return f"against {quote(short(reference_label(judged[0])))} on {some(corpora)}"


def _verdicts_table(
    candidates: Sequence[Candidate], comparisons: Sequence[Comparison], run: Run, store: Store
) -> Table:
    """Gives each candidate one row, the smallest first, whatever the number of corpora."""
    judged = [one for one in comparisons if not one.is_noise_floor]
    labels = Labels([one.comparison for one in candidates])
    has_several = len(groups_of(comparisons)) > 1
    rows = []
    for shown, total, verdict in candidates:
        own = [one for one in judged if one.candidate_number == shown.candidate_number]
        deciding = min(own, key=_worst_first)
        why = brief_reason(deciding, store)
        if verdict == UNSCORED:
            why = "it could not be scored everywhere"
        elif why and has_several:
            why = f"{short(_corpus_of(deciding, judged))}: {why}"
        link = candidate_cell(deciding, {}).link
        name = Cell(labels.of(deciding), is_name=True, link=link)
        rows.append(_row(name, verdict, total, own, why))
    for one in run.unscored or ():
        rows.append(_row(cells.name(one.candidate), UNSCORED, None, [], "it could not be scored"))
    floors = [one for one in comparisons if one.is_noise_floor]
    if floors:
        rows.append(_row(cells.name("(noise floor)"), "", None, floors, "the reference again"))

    kld = "largest KLD" if has_several else "KLD"
    headers: list[str | Cell] = ["candidate", "verdict", "size", kld, Cell("why", is_name=True)]
    notes = [f"All are judged {_against(judged)}.", *labels.remarks(), KLD_MEANS]
    if any(one.cache_size for one in judged) and counts_cache(comparisons):
        notes.insert(1, "Sizes include the KV cache.")
    if any(one.is_served for one in judged):
        notes.append("A server's is estimated from what it generated.")
    figure = table(headers, rows, names=2, folding=(0, 4), note=" ".join(notes))
    return without_empty_columns(figure)


def _worst_first(comparison: Comparison) -> tuple[int, float]:
    kld = comparison.either_kld.value or 0
    return GATE_VERDICTS.index(comparison.verdict or "inconclusive"), -kld


def _corpus_of(comparison: Comparison, judged: Sequence[Comparison]) -> str:
    """Names its corpus, and its protocol if the gate has several on that corpus."""
    titles = {comparison_title(one) for one in judged if one.corpus == comparison.corpus}
    return comparison_title(comparison) if len(titles) > 1 else comparison.corpus


def _row(
    name: Cell, verdict: str, total: int | None, own: Sequence[Comparison], why: str
) -> list[Cell]:
    klds = [one.either_kld.value for one in own if one.either_kld.value is not None]
    kld = max(klds, default=None)
    return [
        name,
        cells.name(verdict, style=f"strong tight {'fail' if verdict == UNSCORED else verdict}"),
        Cell(size(total), value=total),
        Cell(small(kld), value=kld),
        Cell(why, is_name=True, style="prose"),
    ]
