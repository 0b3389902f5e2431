"""Puts the page together."""

import base64
import json
import secrets
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import resources

import jinja2

from ray_eval.core.versions import VERSION
from ray_eval.report import summary
from ray_eval.report.page import curves, details, gates, packing, passages, runs
from ray_eval.report.page.leaderboards import leaderboards
from ray_eval.report.page.parts import Cell, Section, link
from ray_eval.report.page.selection import Selection
from ray_eval.store.store import Row, Store

_FILES = resources.files(__package__)
_PACKED = "<!-- packed -->"  # no text of a user's can spell this, since its < is escaped


def page_of(store: Store) -> str:
    selection = Selection(store)
    last_runs, regressions = runs.last_runs(selection), runs.standing_regressions(selection)
    troubles, gated = runs.troubles(selection, last_runs), gates.gated(selection)
    cases = [rows[0] for rows in regressions[: runs.MOST_CASES]] + gated[-runs.MOST_CASES :]
    boards = leaderboards(selection)
    page = _template().render(
        last_run=last_runs and last_runs[0] | {"counts": summary.counts(last_runs[0])},
        first_board=boards.parts[0] if boards.parts else None,
        tallies=_tallies(selection, len(regressions), troubles, gated),
        summary=_filled(
            runs.regressions(regressions, selection),
            gates.gates(gated, store),
            runs.failures(troubles),
            boards,
        ),
        details=_filled(
            details.domains(selection),
            curves.positions(selection),
            curves.histograms(selection),
            curves.sweeps(selection),
            curves.temperatures(selection),
            details.compressors(selection),
            details.overlaps(selection),
            passages.worst_documents(selection),
        ),
        gains=passages.pairs_with_gains(selection, cases),
        made=f"ray-eval {VERSION}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        modules=_modules(),
        nonce=secrets.token_hex(16),
    )
    first = (row[side] for row in cases for side in ("evaluation_id", "reference_id"))
    parts = packing.packed(selection, first, packing.ROOM - len(page.encode(errors="replace")))
    return page.replace(_PACKED, json.dumps(parts, separators=(",", ":")))


def _filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.parts]


def _tallies(
    selection: Selection, regressions: int, troubles: list[tuple[str, str, str]], gated: list[Row]
) -> list[Cell]:
    def tally(count: int, one: str, several: str, target: str, is_alarm: bool = False) -> Cell:
        style = ("fail" if count else "pass") if is_alarm else ""
        return Cell(f"{count:,}", one if count == 1 else several, style, link=target * bool(count))

    failed = sum(what != "waiting" for _, what, _ in troubles)
    unmet = sum(row["verdict"] != "pass" for row in gated)
    models, corpora = (len({row[n] for row in selection.results}) for n in ("model", "corpus"))
    return [
        *[tally(regressions, "regression", "regressions", "#regressions", True)]
        * (not selection.changes.is_empty()),
        *[tally(unmet, "unmet gate", "unmet gates", "#gates", True)] * bool(gated),
        tally(failed, "failure", "failures", "#failures", True),
        tally(models, "model", "models", link(view="models")),
        tally(corpora, "corpus", "corpora", "#leaderboard"),
    ]


def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"kind": lambda part: type(part).__name__, "asdict": asdict, "read": _read}
    return templates.get_template("page.html")


def _read(name: str) -> str:
    return _FILES.joinpath(name).read_text("utf-8")


def _modules() -> dict[str, dict[str, str]]:
    """An import map that holds the scripts themselves, so that they need no bundler."""
    files = sorted(_FILES.joinpath("scripts").iterdir(), key=lambda file: file.name)
    encoded = {file.name: base64.b64encode(file.read_bytes()).decode() for file in files}
    imports = {
        name.removesuffix(".js"): f"data:text/javascript;base64,{source}"
        for name, source in encoded.items()
    }
    return {"imports": imports}
