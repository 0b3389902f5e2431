"""Puts the page together."""

from datetime import UTC, datetime
from importlib import resources

import jinja2

import ray_eval
from ray_eval.report import nights
from ray_eval.report.page import answer, curves, details
from ray_eval.report.page.shelf import Shelf
from ray_eval.store.store import Store


def page_of(store: Store) -> str:
    shelf = Shelf(store)
    runs, changes = answer.last_runs(shelf), shelf.tables.changes.collect()
    regressions = answer.standing_regressions(shelf, changes)
    troubles, gated = answer.troubles(shelf, runs), answer.gated(shelf)
    sections = [
        answer.regressions(regressions),
        answer.failures(troubles),
        answer.leaderboards(shelf),
        answer.gates(gated),
        curves.training(shelf, changes),
        details.domains(shelf),
        curves.positions(shelf),
        curves.histograms(shelf),
        curves.sweeps(shelf),
        curves.temperatures(shelf),
        details.compressors(shelf),
        answer.overlaps(shelf),
        details.worst_documents(shelf),
        details.records(shelf),
    ]
    failed, unmet = (
        sum(t[1] != "waiting" for t in troubles),
        sum(g["verdict"] != "pass" for g in gated),
    )
    figures = [("regression", len(regressions), True)] * (not changes.is_empty())
    figures += [("failure", failed, True), *[("unmet gate", unmet, True)] * bool(gated)]
    figures += [(n, len({row[n] for row in shelf.latest}), False) for n in ("model", "corpus")]
    files = resources.files(__package__)
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["kind"] = lambda part: type(part).__name__
    return templates.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        style=files.joinpath("page.css").read_text("utf-8"),
        last_run=runs and runs[0] | {"counts": nights.counts(runs[0])},
        figures=[
            (_counted(word, count), count, is_bad and count) for word, count, is_bad in figures
        ],
        sections=[section for section in sections if section.parts],
        made=f"ray-eval {ray_eval.__version__}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _counted(word: str, count: int) -> str:
    return word if count == 1 else "corpora" if word == "corpus" else f"{word}s"
