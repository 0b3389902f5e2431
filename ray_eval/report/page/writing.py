"""Puts the page together."""

import base64
import itertools
import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import resources

import jinja2

from ray_eval.core.versions import VERSION
from ray_eval.report import summary
from ray_eval.report.blocks import Cell, unquoted
from ray_eval.report.cells import link
from ray_eval.report.openings import Regressions
from ray_eval.report.page import alerts, details, packing, passages
from ray_eval.report.page.leaderboards import leaderboards_section
from ray_eval.report.page.scaling import sizes_section
from ray_eval.report.stored.gate_runs import gate_runs
from ray_eval.report.stored.last_runs import last_gate, last_opening, last_runs, split_regressions
from ray_eval.report.stored.selection import Selection
from ray_eval.store.records import Change, Comparison
from ray_eval.store.store import Store

_FILES = resources.files(__package__)
_MOST_GATES = 4
_PACKED = "<!-- packed -->"  # no user's text can equal this, since its < is escaped


def page_of(store: Store) -> str:
    selection = Selection(store)
    runs = last_runs(selection)
    regressions, earlier = split_regressions(selection)
    verdicts = alerts.last_verdicts(selection)
    gates = list(itertools.islice(gate_runs(selection), _MOST_GATES))
    unscored = alerts.unscored_in(runs, selection)
    opening = last_opening(selection)
    leaderboards = leaderboards_section(selection)
    summary_sections = [
        alerts.failures_section(unscored),
        alerts.regressions_section(regressions, selection),
        alerts.gates_section(verdicts, gates, selection),
        alerts.earlier_section(earlier, selection),
        alerts.undecided_section(selection),
        leaderboards,
        sizes_section(selection),
    ]
    detail_sections = [
        details.domains(selection),
        details.positions(selection),
        details.histograms(selection),
        details.sweeps(selection),
        details.temperatures(selection),
        details.compressors(selection),
        details.overlaps(selection),
        passages.worst_documents(selection),
    ]
    cases: list[Change | Comparison] = [
        own[0] for own in [*regressions, *earlier][: alerts.MOST_CASES]
    ]
    cases += verdicts[-alerts.MOST_CASES :]
    page = _template().render(
        last_run=runs[0] if runs else None,
        opening=opening,
        is_of_gate=bool(last_gate(selection) or (runs and runs[0].gate_groups)),
        first_board=leaderboards.parts[0] if leaderboards.parts else None,
        tallies=_tallies(selection, regressions, earlier, verdicts, unscored),
        summary=[section for section in summary_sections if section.parts],
        details=[section for section in detail_sections if section.parts],
        gains=passages.gains_by_pair(selection, cases),
        made=f"ray-eval {VERSION}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        modules=_modules(),
        nonce=secrets.token_hex(16),
    )
    ids = [key for case in cases for key in (case.evaluation_id, case.reference_id)]
    parts = packing.packed(selection, ids, packing.ROOM - len(page.encode(errors="replace")))
    return page.replace(_PACKED, json.dumps(parts, separators=(",", ":")))


def _tallies(
    selection: Selection,
    regressions: Regressions,
    earlier: Regressions,
    verdicts: Sequence[Comparison],
    unscored: Sequence[alerts.Unscored],
) -> list[Cell]:
    """Leaves out alarms that count none, since a green one would speak for the whole page."""
    unmet = sum(comparison.verdict != "pass" for comparison in verdicts)
    failed = sum(one.state != "waiting" for one in unscored)
    models, corpora = (selection.index[column].n_unique() for column in ("model", "corpus"))
    tallies = [
        (len(regressions), "regression", "regressions", "#regressions", "fail"),
        (unmet, "unmet gate", "unmet gates", "#gates", "fail"),
        (failed, "not scored", "not scored", "#failures", "fail"),
        (len(earlier), "earlier regression", "earlier regressions", "#earlier", "inconclusive"),
        (models, "model", "models", link(view="models"), ""),
        (corpora, "corpus", "corpora", "#leaderboard", ""),
    ]
    return [
        Cell(f"{count:,}", one if count == 1 else several, style=style, link=target)
        for count, one, several, target, style in tallies
        if count
    ]


def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "kind": lambda part: type(part).__name__,
        "asdict": asdict,
        "read": _read,
        "counts": summary.counts,
        "unquoted": unquoted,
    }
    return templates.get_template("page.html")


def _read(name: str) -> str:
    return _FILES.joinpath(name).read_text("utf-8")


def _modules() -> dict[str, dict[str, str]]:
    """Returns an import map that holds the scripts themselves, so that they need no bundler."""
    imports = {}
    for file in sorted(_FILES.joinpath("scripts").iterdir(), key=lambda file: file.name):
        source = base64.b64encode(file.read_bytes()).decode()
        imports[file.name.removesuffix(".js")] = f"data:text/javascript;base64,{source}"
    return {"imports": imports}
