"""Writes a run's summary, and posts it to a webhook."""

import html
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_eval.analysis.verdicts import NOT_COMPARED, UNDECIDED
from ray_eval.report.blocks import (
    Block,
    Finding,
    Heading,
    Opening,
    Remark,
    Table,
    quote,
    shortened,
    table,
    without_empty_columns,
)
from ray_eval.report.formats import interval, percent, plural
from ray_eval.report.labels import marked
from ray_eval.store.records import Outcome, Result, Run

NOTHING_NEW = "Nothing new was scored."

_MOST_FINDINGS = 10  # of each kind
_TRIES = 3
_TIMEOUT_SECONDS = 10
_MOST_CHARACTERS = 3500


class Findings(NamedTuple):
    opening: Opening | None = None
    regressions: Sequence[Finding] = ()
    gates: Sequence[Finding] = ()
    leaderboards: Sequence[Finding] = ()


def summary_report(
    run: Run,
    findings: Findings,
    outcomes: Sequence[Outcome],
    results: Sequence[Result],
    warnings: Sequence[str],
) -> Iterator[Block]:
    """Gives the answer, and then what regressed, what failed, what waits and what is new."""
    leaderboards = list(findings.leaderboards)
    opening = findings.opening
    if not opening and run.scored and leaderboards:
        first = leaderboards.pop(0)
        opening = Opening(first.sentences, figure=next(map(shortened, first.figures), None))
    opening = opening or Opening([NOTHING_NEW])
    if run.job:  # one channel may hear from several jobs
        answer, *rest = opening.sentences
        opening = replace(opening, sentences=[f"{quote(run.job)}: {answer}", *rest])
    yield opening
    yield Remark(f"{run.started_at:%Y-%m-%d %H:%M} UTC. {counts(run)}")
    if warnings:
        yield shortened(table(["warning"], [[warning] for warning in warnings]))
    yield from first_findings(findings.regressions, "regression")
    yield from first_findings(findings.gates, "verdict")
    yield from _reasons(
        "Not decided", [one for one in outcomes if one.verdict in (NOT_COMPARED, UNDECIDED)]
    )
    yield from _reasons("Failed", [one for one in outcomes if one.outcome == "failed"])
    yield from _reasons(
        "Left for the next run", [one for one in outcomes if one.outcome == "waiting"]
    )
    scored = {(one.evaluation_id, one.model) for one in outcomes if one.outcome == "scored"}
    new = [result for result in results if (result.evaluation_id, result.model) in scored]
    if new:
        yield Heading("New results")
        yield shortened(_scores(new, outcomes))
    if leaderboards:
        yield Heading("Leaderboards")
        yield from leaderboards


def _reasons(title: str, outcomes: Sequence[Outcome]) -> Iterator[Block]:
    rows = dict.fromkeys((one.model, one.corpus or "", one.reason or "") for one in outcomes)
    if rows:
        yield Heading(title)
        reasons = table(["model", "corpus", "why"], rows, names=3, folding=(0, 1, 2))
        yield shortened(without_empty_columns(reasons))


def first_findings(findings: Sequence[Finding], noun: str) -> Iterator[Block]:
    yield from findings[:_MOST_FINDINGS]
    rest = len(findings) - _MOST_FINDINGS
    if rest > 0:
        yield Remark(f"And {plural(rest, f'more {noun}')}. See `ray-eval report`.")


def counts(run: Run) -> str:
    """Says how much the run did."""
    sentences = [
        f"Results: {run.scored or 0:,} scored, {run.reused or 0:,} reused, "
        f"{run.failed or 0:,} failed, {run.waiting or 0:,} waiting."
    ]
    if run.compared:
        sentences.append(f"{plural(run.compared, 'comparison')} with earlier results.")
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
