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
from ray_eval.report.page import alerts, choices, details, packing, passages
from ray_eval.report.page.gate_runs import gate_runs
from ray_eval.report.page.leaderboards import leaderboards_section
from ray_eval.report.page.scaling import sizes_section
from ray_eval.report.page.selection import Selection
from ray_eval.store.records import Change, Comparison
from ray_eval.store.store import Store

_FILES = resources.files(__package__)
_MOST_GATES = 4
_PACKED = "<!-- packed -->"  # no user's text can equal this, since its < is escaped


def page_of(store: Store) -> str:
    selection = Selection(store)
    runs = alerts.last_runs(selection)
    regressions = alerts.standing_regressions(selection)
    verdicts = alerts.last_verdicts(selection)
    gates = list(itertools.islice(gate_runs(selection), _MOST_GATES))
    unscored = alerts.unscored_in(runs, selection)
    leaderboards = leaderboards_section(selection)
    summary_sections = [
        alerts.regressions_section(regressions, selection),
        alerts.gates_section(verdicts, gates, selection),
        alerts.failures_section(unscored),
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
    cases: list[Change | Comparison] = [changes[0] for changes in regressions[: alerts.MOST_CASES]]
    cases += verdicts[-alerts.MOST_CASES :]
    page = _template().render(
        last_run=runs[0] if runs else None,
        choice=choices.finding_of(gates[0]) if gates and gates[0].run == runs[0] else None,
        first_board=leaderboards.parts[0] if leaderboards.parts else None,
        tallies=_tallies(selection, len(regressions), verdicts, unscored),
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
    regressions: int,
    verdicts: Sequence[Comparison],
    unscored: Sequence[alerts.Unscored],
) -> list[Cell]:
    tallies = []
    if not selection.changes.is_empty():
        tallies.append(_alarm(regressions, "regression", "regressions", "#regressions"))
    if verdicts:
        unmet = sum(comparison.verdict != "pass" for comparison in verdicts)
        tallies.append(_alarm(unmet, "unmet gate", "unmet gates", "#gates"))
    failed = sum(one.state != "waiting" for one in unscored)
    return [
        *tallies,
        _alarm(failed, "failure", "failures", "#failures"),
        _tally(selection.index["model"].n_unique(), "model", "models", link(view="models")),
        _tally(selection.index["corpus"].n_unique(), "corpus", "corpora", "#leaderboard"),
    ]


def _tally(count: int, one: str, several: str, target: str, style: str = "") -> Cell:
    noun = one if count == 1 else several
    return Cell(f"{count:,}", noun, style=style, link=target if count else "")


def _alarm(count: int, one: str, several: str, target: str) -> Cell:
    return _tally(count, one, several, target, "fail" if count else "pass")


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
