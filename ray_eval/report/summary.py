"""Writes a run's summary, and posts it to a webhook."""

import html
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_eval.analysis.verdicts import FAILED, FIRST, NO_WORSE, WORST_FIRST
from ray_eval.report.blocks import Block, Finding, Heading, Remark, Table, shortened, table
from ray_eval.report.formats import interval, percent, plural
from ray_eval.report.labels import marked
from ray_eval.store.records import Outcome, Result, Run

_MOST_FINDINGS = 10  # of each kind
_TRIES = 3
_TIMEOUT_SECONDS = 10
_MOST_CHARACTERS = 3500


class Findings(NamedTuple):
    regressions: Sequence[Finding] = ()
    gates: Sequence[Finding] = ()
    leaderboards: Sequence[Finding] = ()
    choice: Finding | None = None


def summary_report(
    run: Run,
    findings: Findings,
    outcomes: Sequence[Outcome],
    results: Sequence[Result],
    warnings: Sequence[str],
) -> Iterator[Block]:
    """Says what regressed, what failed, what waits and what is new."""
    yield Heading(f"{run.job or 'ray-eval'}, {run.started_at:%Y-%m-%d %H:%M} UTC")
    yield Remark(f"{_headline(run, findings)} {counts(run)}")
    if findings.choice:
        yield findings.choice
    # Beside a gate's verdicts, "first of its series" would be taken for one of them.
    if findings.gates:
        outcomes = [replace(one, verdict=None) if one.verdict == FIRST else one for one in outcomes]
    yield from verdicts_report(outcomes)
    yield from first_findings(findings.regressions, "regression")
    yield from first_findings(findings.gates, "verdict")
    if warnings:
        yield shortened(table(["warning"], [[warning] for warning in warnings]))
    for state, title in ("failed", "Failed"), ("waiting", "Left for the next run"):
        rows = [(one.model, one.reason or "") for one in outcomes if one.outcome == state]
        if rows:
            yield Heading(title)
            yield shortened(table(["model", "why"], dict.fromkeys(rows), names=2, folding=(0, 1)))
    if findings.leaderboards:
        yield Heading("Leaderboards")
        yield from findings.leaderboards
    scored = {(one.evaluation_id, one.model) for one in outcomes if one.outcome == "scored"}
    new = [result for result in results if (result.evaluation_id, result.model) in scored]
    if new:
        yield Heading("New results")
        yield shortened(_scores(new, outcomes))


def verdicts_report(outcomes: Sequence[Outcome]) -> Iterator[Block]:
    """Counts the new results by verdict, and gives the reason for each that is not fine."""
    tally = Counter(one.verdict for one in outcomes if one.verdict)
    if not tally:
        return
    parts = [f"{tally[verdict]:,} {verdict}" for verdict in WORST_FIRST if tally[verdict]]
    yield Remark(f"Against earlier results: {', '.join(parts)}.")
    rows = [
        (one.model, one.corpus or "", verdict, one.reason or "")
        for verdict in WORST_FIRST
        if verdict not in (FAILED, NO_WORSE, FIRST)  # failures have a table of their own
        for one in outcomes
        if one.verdict == verdict
    ]
    if rows:
        headers = "model", "corpus", "verdict", "why"
        yield shortened(table(headers, dict.fromkeys(rows), names=4, folding=(0, 1, 3)))


def first_findings(findings: Sequence[Finding], noun: str) -> Iterator[Block]:
    yield from findings[:_MOST_FINDINGS]
    rest = len(findings) - _MOST_FINDINGS
    if rest > 0:
        yield Remark(f"And {plural(rest, f'more {noun}')}. See `ray-eval report`.")


def counts(run: Run) -> str:
    """Says how much the run did."""
    sentences = [
        f"{run.scored or 0:,} scored, {run.reused or 0:,} reused, {run.failed or 0:,} failed, "
        f"{run.waiting or 0:,} waiting."
    ]
    if run.tokens_per_second:
        sentences.append(
            f"{run.tokens:,} tokens at {run.tokens_per_second:,.0f} a second, in "
            f"{run.worker_hours:.3g} worker hours."
        )
    if run.tokens_reused:
        sentences.append(f"{run.tokens_reused:,} tokens reused.")
    return " ".join(sentences)


def post(variable: str, text: str) -> str | None:
    """Posts in Slack's format to the URL in that environment variable.

    Returns what went wrong, if anything did. The URL is a secret, so no message repeats it.
    """
    url = os.environ.get(variable, "").strip()
    if not url.startswith(("http://", "https://")):
        return f"{variable} holds no http or https URL"
    # Escaped and unformatted, a model's name can neither link nor mention.
    escaped = html.escape(text[:_MOST_CHARACTERS], quote=False)
    body = json.dumps({"text": escaped, "mrkdwn": False, "unfurl_links": False}).encode()
    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                # A redirect is followed without the body.
                return None if reply.url == request.full_url else "it redirects elsewhere"
        except urllib.error.HTTPError as error:
            fault = f"it answered with status {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            fault = f"it did not answer ({type(cause).__name__})"
    return fault


def _headline(run: Run, findings: Findings) -> str:
    headline = "" if findings.gates else "Nothing to compare."
    regressions = plural(len(findings.regressions), "regression")
    if findings.regressions and not run.compared:
        headline = f"{regressions} from an earlier attempt."
    elif run.compared:
        headline = f"{regressions} in {plural(run.compared, 'comparison')}."
    if findings.gates and run.status in ("gated", "failed"):
        headline += " A candidate did not pass its gate."
    elif findings.gates:
        headline += " Every candidate passed its gate."
    return headline.strip()


def _scores(results: Sequence[Result], outcomes: Sequence[Outcome]) -> Table:
    verdicts = {(one.evaluation_id, one.model, one.corpus): one.verdict for one in outcomes}
    headers = ["model", "corpus", "protocol", "against earlier", "bits/byte", "95% interval"]
    has_tasks = any(result.is_task for result in results)
    if has_tasks:
        headers.append("accuracy")
    rows = []
    for result in results:
        verdict = verdicts.get((result.evaluation_id, result.model, result.corpus)) or "–"
        row = [marked(result), result.corpus, result.protocol_label, verdict]
        row += interval(result.bpb, 4)
        if has_tasks:
            row.append(percent(result.answers.acc.value))
        rows.append(row)
    return table(headers, rows, names=4)
