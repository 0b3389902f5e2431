"""Reports results in tables that fit 100 columns."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_eval.core.groups import grouped
from ray_eval.report import explanations
from ray_eval.report.blocks import Block, Heading, Remark, Table, quote, shortened, table
from ray_eval.report.formats import (
    count,
    interval,
    listed,
    noted,
    number,
    percent,
    sample_mark,
    short_id,
    size,
)
from ray_eval.report.labels import cache_mark, engine_label, marked
from ray_eval.report.metrics import metrics_table, subgroups
from ray_eval.report.warnings import doubts_about, outdated_notes
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Interval, Row
from ray_eval.store.forgetting import Forgotten
from ray_eval.store.identity import are_at_default_contexts
from ray_eval.store.records import Answers, Domain, Result

Read = Callable[[str, str], Sequence[Row]]
"""Returns a table's rows for an evaluation id."""

_MOST_DOMAINS = 12
_SCORES = ("tokens", "perplexity", "95% interval", "bits/byte", "95% interval")
_TASK_SCORES = ("accuracy", "95% interval", "normalized", "answer share", "answer bits/byte")


class _Group(NamedTuple):
    """Holds the results that share a table."""

    title: str
    first_header: str
    results: list[Result]


def brief_report(results: Sequence[Result]) -> Iterator[Block]:
    """Gives one table for each text."""
    for group in _groups([result for result in results if not result.is_task], whole=False):
        yield from _scores(group)
        yield from _remarks(group.results)
    yield from _tasks(results, lambda *_: (), whole=False)
    yield from map(Remark, outdated_notes(results))


def results_report(results: Sequence[Result], read: Read, whole: bool = False) -> Iterator[Block]:
    """Gives every measure. With `whole`, it adds each result's tables and all of its columns."""
    for group in _groups([result for result in results if whole or not result.is_task], whole):
        yield from _scores(group)
        yield from _more_measures(group)
        if whole or len(group.results) == 1:
            for result in group.results:
                yield from _own_tables(result, read, whole)
        elif read("baselines", group.results[0].evaluation_id):
            yield Remark("`ray-eval show ID` sets a result among its baselines.")
        yield from _remarks(group.results)
        if whole:
            yield from map(_columns, group.results)
    yield from _tasks(results, read, whole)
    yield from map(Remark, outdated_notes(results))


def forgotten_report(forgotten: Forgotten, is_dry_run: bool) -> Iterator[Block]:
    rows = []
    for result in forgotten.results:
        key = short_id(result.evaluation_id)
        if result.evaluation_id in forgotten.renamed:
            key += " *"
        rows.append([marked(result), result.corpus, result.protocol_label, key])
    yield table(["model", "corpus", "protocol", "id"], rows, names=4, folding=(0, 1, 2))
    verb = "Would remove" if is_dry_run else "Removed"
    yield Remark(
        f"{verb} {len(rows):,} result(s), {forgotten.comparisons:,} comparison(s) and "
        f"{forgotten.changes:,} change(s): {size(forgotten.size)}."
    )
    if forgotten.renamed:
        yield Remark("A * marks one that stays under another name. Give its id to remove it too.")


def _groups(results: Sequence[Result], whole: bool) -> list[_Group]:
    """Groups the models under each protocol or, in a sweep, the protocols of each model."""
    models = {result.model for result in results}
    protocols = {result.protocol_label for result in results}
    ways = Counter((result.model, result.corpus) for result in results)
    is_sweep = not whole and len(models) < len(protocols) and max(ways.values()) > 1
    groups: dict[tuple[str, str], _Group] = {}
    at_own_contexts = _at_own_contexts(results)
    for result in results:
        if is_sweep:
            group = _Group(f"{result.corpus} · {result.model}", "protocol", [])
            result = replace(result, model=result.protocol_label)
        elif (result.corpus_fingerprint, result.protocol) in at_own_contexts:
            group = _Group(
                f"{result.corpus} · {result.protocol}, each model's own context", "model", []
            )
        else:
            group = _Group(f"{result.corpus} · {result.protocol_label}", "model", [])
        groups.setdefault((group.title, result.corpus_fingerprint), group).results.append(result)
    return list(groups.values())


def _at_own_contexts(results: Sequence[Result]) -> set[tuple[str, str]]:
    """Returns the texts and protocols whose models differ only in their default contexts."""
    found = set()
    for first, *others in grouped(results, lambda one: (one.corpus_fingerprint, one.protocol)):
        are_alike = all(are_at_default_contexts(first, other) for other in others)
        if are_alike and any(other.context != first.context for other in others):
            found.add((first.corpus_fingerprint, first.protocol))
    return found


def _scores(group: _Group) -> Iterator[Block]:
    yield Heading(group.title)
    rows = [
        [marked(result), short_id(result.evaluation_id), *_score_cells(result)]
        for result in group.results
    ]
    yield table([group.first_header, "id", *_SCORES], rows, names=2)
    yield from _metrics([one for one in group.results if not one.is_task], group.first_header)
    of_chats = [result for result in group.results if result.emitted.emitted_tokens]
    if of_chats:
        yield from explanations.emitted_report(of_chats, group.first_header)


def _metrics(results: Sequence[Result], first_header: str) -> Iterator[Table]:
    """Leaves out a table that would only repeat the accuracies."""
    metrics = [one for result in results for one in result.metrics or ()]
    if not all(one.metric in ("acc", "acc_norm") and one.is_mean for one in metrics):
        named = [(marked(result), result.metrics) for result in results]
        yield from filter(None, [metrics_table(first_header, named)])


def _score_cells(scored: Result | Domain) -> list[str]:
    return [count(scored.tokens), *interval(scored.ppl, 2), *interval(scored.bpb, 4)]


def _more_measures(group: _Group) -> Iterator[Block]:
    samples = [_sample_row(result) for result in group.results if result.is_sample]
    if samples:
        headers = ["control variates", "documents", "perplexity", "of the whole corpus (95%)"]
        yield table([group.first_header, *headers], samples, names=2)
    headers = ["engine", "bits/tok", "bits/char", "word ppl", "nats/tok", "± SE", "iid SE"]
    yield table([group.first_header, *headers], map(_detail_row, group.results), names=2)
    with_confidence = [result for result in group.results if result.temperatures]
    if with_confidence:
        yield from explanations.confidence_report(with_confidence)


def _sample_row(result: Result) -> list[str]:
    controls = ", ".join(map(short_id, result.control_ids or ())) or "none"
    of_corpus = Interval(result.ppl.value, result.ppl_corpus_low, result.ppl_corpus_high)
    return [result.model, controls, count(result.documents), *interval(of_corpus, 2)]


def _detail_row(result: Result) -> list[str]:
    cache = cache_mark(result.model, result.engine, result.engine_options)
    return [
        noted(result.model, listed(cache, "outdated" if result.outdated else "")),
        engine_label(result.engine, result.dtype),
        number(result.bits_per_token, 4),
        number(result.bpc, 4),
        number(result.word_ppl, 2),
        number(result.bits_per_token and result.bits_per_token * math.log(2), 4),
        number(result.nll_se, 4),
        number(result.nll_se_iid, 4),
    ]


def _own_tables(result: Result, read: Read, whole: bool) -> Iterator[Block]:
    domains = [Domain.from_row(row) for row in read("domains", result.evaluation_id)]
    if len(domains) > 1:
        yield _domains(result, domains, None if whole else _MOST_DOMAINS)
    if result.temperatures:
        yield explanations.temperatures_table(read("temperatures", result.evaluation_id))
        yield explanations.costliest_table(read("costliest_tokens", result.evaluation_id))
    baselines = read("baselines", result.evaluation_id)
    if baselines:
        yield from explanations.baselines_report(result, baselines)


def _domains(result: Result, domains: Sequence[Domain], most: int | None) -> Table:
    headers = ["domain", "documents", *_SCORES]
    rows = []
    for domain in sorted(domains, key=lambda one: -one.tokens):
        name = noted(domain.domain or NO_DOMAIN, sample_mark(domain.share_scored))
        rows.append([name, count(domain.documents), *_score_cells(domain)])
    shown = shortened(table(headers, rows), most)
    macro = ["macro average", "", "", number(result.macro_ppl, 2), "", number(result.macro_bpb, 4)]
    return table(headers, [*shown.rows, macro])


def _columns(result: Result) -> Table:
    rows = [[name, "–" if value is None else str(value)] for name, value in result.to_row().items()]
    return table(["column", "value"], rows, names=2, folding=(1,))


def _tasks(results: Sequence[Result], read: Read, whole: bool) -> Iterator[Block]:
    tasks: dict[object, list[Result]] = {}
    for result in results:
        if result.is_task:
            # A context that cuts no question short makes no difference.
            context = result.context if result.answers.questions_truncated else None
            tasks.setdefault((result.corpus, result.corpus_fingerprint, context), []).append(result)
    for group in tasks.values():
        yield Heading(group[0].corpus)
        rows = [
            [marked(result), short_id(result.evaluation_id), *_task_cells(result.answers)]
            for result in group
        ]
        yield table(["model", "id", *_TASK_SCORES], rows, names=2)
        yield from _metrics(group, "model")
        domains = read("task_domains", group[0].evaluation_id) if len(group) == 1 else ()
        if len(domains) > 1:
            within = subgroups(read("metrics", group[0].evaluation_id), domains)
            yield from filter(None, [metrics_table("group", within)])
            yield shortened(_task_domains(domains), None if whole else _MOST_DOMAINS)
        yield _questions(group)
        yield from map(Remark, dict.fromkeys(line for one in group for line in _left_out(one)))


def _task_domains(domains: Sequence[Row]) -> Table:
    rows = [
        [row["domain"] or NO_DOMAIN, count(row["questions"]), *_task_cells(Answers.from_row(row))]
        for row in sorted(domains, key=lambda row: -row["questions"])
    ]
    return table(["domain", "questions", *_TASK_SCORES], rows)


def _task_cells(answers: Answers) -> list[str]:
    return [
        percent(answers.acc.value),
        "–" if answers.acc.low is None else f"{answers.acc.low:.1%} – {answers.acc.high:.1%}",
        percent(answers.acc_norm.value),
        percent(answers.answer_share.value),
        number(answers.answer_bpb.value, 4),
    ]


def _questions(results: Sequence[Result]) -> Remark:
    largest = max((result.answers for result in results), key=lambda one: one.questions or 0)
    questions = count(largest.questions)
    if largest.chance:
        return Remark(f"{questions} questions. Guessing would get {largest.chance:.1%}.")
    perplexities = ", ".join(number(result.answers.answer_ppl, 2) for result in results)
    return Remark(f"{questions} endings. Perplexity of an ending: {perplexities}.")


def _remarks(results: Sequence[Result]) -> Iterator[Block]:
    # A GGUF file's tokenizer is another than its original's, and mostly gives the same tokens.
    have_same_tokens = len({(result.tokens, result.bytes) for result in results}) == 1
    if len({result.tokenizer_fingerprint for result in results}) > 1 and not have_same_tokens:
        yield Remark("Their tokenizers differ, so compare bits per byte, and not perplexities.")
    yield from map(Remark, dict.fromkeys(line for one in results for line in _remarks_on(one)))


def _remarks_on(result: Result) -> Iterator[str]:
    if not result.tokens:
        yield "These chats have no reasoning or content, and so no perplexity."
    elif result.nll_se is None:
        yield "There is too little text for an interval."
    elif result.is_sample:
        yield "Intervals and SE are clustered by document, and include the error from sampling."
    elif result.cluster_unit == "document":
        yield f"Intervals and SE are clustered by document ({result.clusters:,})."
    else:
        yield f"Intervals and SE come from {result.clusters} blocks, and speak of this text alone."
    if result.is_sample:
        yield "A sample's measures are estimates for the whole corpus. Its tokens are those scored."
    yield from _left_out(result)
    if result.tokens_left_out:
        yield f"Tokens left out by the protocol or a cap: {result.tokens_left_out:,}."
    has_domains = result.domain_field or "domain_from" in (result.corpus_options or "")
    if result.protocol == "paloma" and has_domains:
        yield f"{quote(result.model)}: macro average perplexity {number(result.macro_ppl, 2)}."


def _left_out(result: Result) -> Iterator[str]:
    if result.documents_skipped:
        yield f"Empty documents skipped: {result.documents_skipped:,}."
    if result.documents_broken:
        yield f"Broken records skipped: {result.documents_broken:,}."
    if result.documents_excluded:
        yield f"Documents left out by their ids: {result.documents_excluded:,}."
    if result.documents_unselected and not result.is_sample:
        yield f"Documents too short or not in the sample: {result.documents_unselected:,}."
    for doubt in doubts_about(result):
        yield quote(f"{result.model}: {doubt}")
