"""Builds the sections that ask for action: regressions, gates' verdicts and failures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.boards import RESULT_NAMES
from ray_eval.analysis.gate import questions_in
from ray_eval.analysis.pairing import as_judged, paired_questions, paired_spans
from ray_eval.analysis.verdicts import NOT_COMPARED, UNDECIDED
from ray_eval.core.errors import InputError
from ray_eval.core.groups import grouped
from ray_eval.measures.divergence.verdicts import GATE_VERDICTS
from ray_eval.measures.turn_parts import is_part
from ray_eval.report.blocks import Cell, Table, table
from ray_eval.report.cells import counted, measured, name
from ray_eval.report.comparisons import measures_table
from ray_eval.report.formats import MEASURES, listed, number, one_line, short
from ray_eval.report.gates import MEASURES_MEAN
from ray_eval.report.openings import has_stopped
from ray_eval.report.page.choices import choice_parts, has_sizes, verdict_cell
from ray_eval.report.page.parts import Case, Choice, Part, Section
from ray_eval.report.questions import lost_answers_table
from ray_eval.report.rankings import known_measures
from ray_eval.report.regressions import regression_finding, worst_domain
from ray_eval.report.servers import server_tables
from ray_eval.report.stored.gate_runs import GateRun
from ray_eval.report.stored.last_runs import outcomes_of, when_found
from ray_eval.report.stored.selection import MOST_ROWS, Selection
from ray_eval.report.tokens import worst_tokens_table
from ray_eval.report.verdicts import (
    candidate_cell,
    checks_table,
    deciding_checks,
    gate_finding,
)
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Interval
from ray_eval.store.files import StoreError
from ray_eval.store.records import Change, Comparison, Outcome, Run
from ray_eval.store.store import Store

MOST_CASES = 30
_MOST_DOCUMENTS = 5
_RANKED_MEASURES = "acc_delta", "ppl_ratio", "kld", "sampled_kld", "top1_agreement", "rms_dp"
# What each document adds to the harm that a check measures.
_HARM = {
    "ppl_ratio": pl.col("nll") - pl.col("reference_nll"),
    "kld": pl.col("kld") * pl.col("tokens"),
    "top1_agreement": (1 - pl.col("top1_agreement")) * pl.col("tokens"),
}


class Unscored(NamedTuple):
    name: str
    state: str
    reason: str


def undecided_section(selection: Selection) -> Section:
    """Lists the last steps whose checks did not show that they are no worse."""
    judged = selection.tables.outcomes.drop_nulls("verdict").sort("run_id").collect()
    last = judged.unique(RESULT_NAMES, keep="last", maintain_order=True)
    newest = last.join(selection.newest, RESULT_NAMES, "semi", maintain_order="left").reverse()
    open_ = Outcome.from_frame(newest.filter(pl.col("verdict").is_in([NOT_COMPARED, UNDECIDED])))
    rows = [
        [
            name(one.model, one.corpus or ""),
            name(one.verdict or "", style="tight"),
            Cell(one_line(one.reason or ""), is_name=True, style="prose"),
        ]
        for one in open_[:MOST_ROWS]
    ]
    note = f"And {len(open_) - MOST_ROWS:,} more." if len(open_) > MOST_ROWS else ""
    parts = [table(["model", "verdict", "why"], rows, names=3, note=note)] if rows else []
    lead = "These raised no regression, and yet may be worse than an earlier result."
    return Section("undecided", "Not decided", lead, parts)


def regressions_section(regressions: list[list[Change]], selection: Selection) -> Section:
    lead = "The last run found these worse than an earlier checkpoint or than the baseline."
    cases = _cases(regressions, selection)
    return Section("regressions", "Regressions", _with_rest(lead, regressions), cases)


def earlier_section(regressions: list[list[Change]], selection: Selection) -> Section:
    lead = "Earlier runs found these: in a series' last step, or in another job's last run."
    cases = []
    for case, (first, *_) in zip(_cases(regressions, selection), regressions, strict=False):
        sentences = [when_found(first.run_id, selection), *case.finding.sentences]
        cases.append(replace(case, finding=replace(case.finding, sentences=sentences)))
    return Section("earlier", "Earlier regressions", _with_rest(lead, regressions), cases)


def _with_rest(lead: str, regressions: list[list[Change]]) -> str:
    rest = len(regressions) - MOST_CASES
    return f"{lead} The table changes has {rest:,} more." if rest > 0 else lead


def _cases(regressions: list[list[Change]], selection: Selection) -> list[Case]:
    compared = dict(selection.changes.group_by("run_id").len().rows())
    cases = []
    for changes in regressions[:MOST_CASES]:
        first = changes[0]
        finding = regression_finding(changes, compared[first.run_id], selection.by_id)
        curve = None
        if first.step is not None and finding.subject and finding.subject.link:
            domain = worst_domain(changes)
            text = f"See its curve in {short(domain)}" if domain else "See its curve"
            curve = Cell(text, link=finding.subject.link)
        cases.append(Case(finding, _regression_evidence(changes, selection), curve))
    return cases


def _regression_evidence(changes: list[Change], selection: Selection) -> list[Table]:
    """Lists what lost most against the first change's reference, where that change lies."""
    first = changes[0]
    if first.suite:
        return []
    try:
        reference = selection.by_id[first.reference_id]
        result = selection.by_id[first.evaluation_id]
        documents = paired_spans(reference, result, selection.store).documents
    except (KeyError, InputError, StoreError):  # one has since been forgotten or damaged
        return []
    documents = as_judged(documents, reference, result).with_columns(documents["bytes"])
    if not (first.is_overall or is_part(first.domain)):
        domains = [one.domain for one in changes if one.reference_id == first.reference_id]
        documents = documents.filter(pl.col("domain").is_in(domains, nulls_equal=True))

    bits = (pl.col("nll") - pl.col("reference_nll")) / math.log(2)
    worst = documents.with_columns(bits=bits).filter(bits > 0).sort("bits", descending=True)
    rows = [
        [
            name(row["document_id"]),
            name(row["domain"] or NO_DOMAIN),
            counted(row["bytes"]),
            Cell(number(row["bits"], 1, "+"), style="strong", value=row["bits"]),
        ]
        for row in worst.head(_MOST_DOCUMENTS).to_dicts()
    ]
    title = f"Those that lost most against {short(reference.model)}"
    evidence = [table(["document", "domain", "bytes", "bits added"], rows, names=2, title=title)]
    if result.is_task:
        ids = first.reference_id, first.evaluation_id
        evidence.append(lost_answers_table(paired_questions(*ids, documents, selection.store)))
    return [one for one in evidence if one.rows]


def last_verdicts(selection: Selection) -> list[Comparison]:
    return Comparison.from_frame(selection.last_judged.tail(MOST_ROWS))


def gates_section(
    verdicts: list[Comparison], gates: list[GateRun], selection: Selection
) -> Section:
    newest_first = verdicts[::-1]
    ordered = sorted(newest_first, key=lambda one: GATE_VERDICTS.index(one.verdict or ""))
    parts: list[Part] = []
    of_lone_candidates: list[Part] = []  # their verdict is the answer, and so comes first
    for gate in gates:
        own = list(choice_parts(gate, selection))
        if any(isinstance(part, Choice) for part in own):
            parts += own
        else:
            of_lone_candidates += own
    charted = {one for gate in gates if has_sizes(gate) for one in gate.comparisons}
    for one in ordered[:MOST_CASES]:
        finding = gate_finding(one, selection.by_id, selection.store)
        finding = replace(finding, subject=_subject(one, selection))
        parts.append(Case(finding, _gate_evidence(one, selection.store)))
    parts += of_lone_candidates
    for group in grouped(verdicts, lambda one: (one.reference, one.corpus, one.protocol_label)):
        if (len(group) > 1 or len(verdicts) > MOST_CASES) and not charted.issuperset(group):
            parts.append(_ranking(group, selection))
    lead = "A candidate passes when each whole 95% interval lies within its limit."
    lead += f" {MEASURES_MEAN}"
    return Section("gates", "Gates", lead, parts)


def _subject(comparison: Comparison, selection: Selection) -> Cell:
    cell = candidate_cell(comparison, selection.by_id)
    replaced = selection.weights.replaced([comparison])
    earlier = "not its last check" if comparison.is_served else "earlier weights"
    marks = [
        earlier if comparison.candidate in replaced else "",
        "earlier reference" if comparison.reference in replaced else "",
    ]
    return replace(cell, note=listed(*marks, cell.note))


def _ranking(group: list[Comparison], selection: Selection) -> Table:
    first = group[0]
    measures = known_measures(_RANKED_MEASURES, group)
    rows = []
    for comparison in sorted(group, key=lambda one: one.either_kld.value or 0):
        figures = [measured(comparison.estimates[measure], measure) for measure in measures]
        rows.append([_subject(comparison, selection), verdict_cell(comparison), *figures])
    headers = ["candidate", "verdict", *(MEASURES[measure].title for measure in measures)]
    title = f"All against {short(first.reference)} · {short(first.corpus)} · {first.protocol_label}"
    have_sizes = sum(not one.is_served for one in group) > 1
    note = "To choose among these by size, run one gate on them all." if have_sizes else ""
    return table(headers, rows, names=2, title=title, note=note)


def _gate_evidence(comparison: Comparison, store: Store) -> list[Table]:
    if comparison.is_served:
        evidence = list(server_tables(comparison, store))
    else:
        evidence = _behind_verdict(comparison, store)
    if comparison.is_task and comparison.has_results:
        evidence.append(lost_answers_table(questions_in(comparison, store)))
    checks = comparison.checks or ()
    unmet = {one.domain for one in checks if one.verdict != "pass"}
    passed = [one for one in checks if one.domain and one.domain not in unmet]
    evidence.append(replace(checks_table(passed[:MOST_ROWS]), title="Domains that passed"))
    evidence.append(replace(measures_table(comparison), title="Every measure, on all the text"))
    return [one for one in evidence if one.rows]


def _behind_verdict(comparison: Comparison, store: Store) -> list[Table]:
    """Lists the documents and tokens behind the first check that decided the verdict."""
    domain = None
    measure = "kld"
    if comparison.verdict != "pass" and comparison.deciding_checks:
        check = deciding_checks(comparison)[0]
        domain = None if is_part(check.domain) else check.domain
        measure = check.measure if check.measure in _HARM else "ppl_ratio"
    documents = store.read_table("comparison_documents", comparison.comparison_id)
    tokens = store.read_table("worst_tokens", comparison.comparison_id)
    where = ""
    if domain:
        in_domain = pl.col("domain").fill_null(NO_DOMAIN) == domain
        documents = documents.filter(in_domain)
        tokens = tokens.filter(in_domain)
        where = f" in {short(domain)}"

    return [
        _harmful_documents(documents, measure, where),
        replace(worst_tokens_table(tokens), title=f"Tokens{where} with the largest KLD"),
    ]


def _harmful_documents(documents: pl.DataFrame, measure: str, where: str) -> Table:
    worst = documents.sort(_HARM[measure], descending=True, nulls_last=True)
    rows = [
        [
            name(row["document_id"], row["domain"] or ""),
            counted(row["tokens"]),
            *(measured(Interval(row[shown]), shown) for shown in _HARM),
        ]
        for row in worst.head(_MOST_DOCUMENTS).to_dicts()
    ]
    headers = ["document", "tokens", *(MEASURES[shown].title for shown in _HARM)]
    title = f"Documents{where} that do most harm to the {MEASURES[measure].title}"
    return table(headers, rows, title=title)


def unscored_in(runs: Sequence[Run], selection: Selection) -> list[Unscored]:
    """Returns the runs that broke off and the models that failed, and then those that wait."""
    unscored = [
        Unscored(f"the run {run.run_id}", run.status, run.error or "It has no summary.")
        for run in runs
        if has_stopped(run)
    ]
    for run in runs:
        outcomes = [
            one for one in outcomes_of(run, selection) if one.outcome in ("failed", "waiting")
        ]
        for own in grouped(outcomes, lambda one: (one.model, one.outcome)):
            reasons = dict.fromkeys(one.reason or "" for one in own)
            if len(reasons) > 1:
                reasons = dict.fromkeys(f"On {one.corpus}: {one.reason}" for one in own)
            unscored.append(Unscored(own[0].model, own[0].outcome, " ".join(reasons)))
    return sorted(dict.fromkeys(unscored), key=lambda one: one.state == "waiting")


def failures_section(unscored: Sequence[Unscored]) -> Section:
    rows = [
        [
            name(one.name),
            name(one.state, style="tight" if one.state == "waiting" else "tight fail"),
            Cell(one_line(one.reason), is_name=True, style="prose"),
        ]
        for one in unscored[:MOST_ROWS]
    ]
    note = f"And {len(unscored) - MOST_ROWS:,} more." if len(unscored) > MOST_ROWS else ""
    parts = [table(["model", "state", "why"], rows, names=3, note=note)] if rows else []
    lead = "From the last run of each job. The next one tries these again."
    return Section("failures", "Not scored", lead, parts)
