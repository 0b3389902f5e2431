"""Puts the page together."""

from datetime import UTC, datetime
from importlib import resources

import jinja2

from ray_eval.core.versions import VERSION
from ray_eval.report import summary
from ray_eval.report.page import answer, curves, details
from ray_eval.report.page.selection import Selection
from ray_eval.store.store import Store


def page_of(store: Store) -> str:
    selection = Selection(store)
    runs, changes = answer.last_runs(selection), selection.tables.changes.collect()
    regressions = answer.standing_regressions(selection, changes)
    troubles, gated = answer.troubles(selection, runs), answer.gated(selection)
    sections = [
        answer.regressions(regressions),
        answer.failures(troubles),
        answer.leaderboards(selection),
        answer.gates(gated),
        curves.training(selection, changes),
        details.domains(selection),
        curves.positions(selection),
        curves.histograms(selection),
        curves.sweeps(selection),
        curves.temperatures(selection),
        details.compressors(selection),
        answer.overlaps(selection),
        details.worst_documents(selection),
        details.records(selection),
    ]
    failed, unmet = (
        sum(t[1] != "waiting" for t in troubles),
        sum(g["verdict"] != "pass" for g in gated),
    )
    figures = [("regression", len(regressions), True)] * (not changes.is_empty())
    figures += [("failure", failed, True), *[("unmet gate", unmet, True)] * bool(gated)]
    figures += [(n, len({row[n] for row in selection.latest}), False) for n in ("model", "corpus")]
    files = resources.files(__package__)
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["kind"] = lambda part: type(part).__name__
    return templates.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        style=files.joinpath("page.css").read_text("utf-8"),
        last_run=runs and runs[0] | {"counts": summary.counts(runs[0])},
        figures=[
            (_counted(word, count), count, is_bad and count) for word, count, is_bad in figures
        ],
        sections=[section for section in sections if section.parts],
        made=f"ray-eval {VERSION}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _counted(word: str, count: int) -> str:
    return word if count == 1 else "corpora" if word == "corpus" else f"{word}s"
