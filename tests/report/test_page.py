import re

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from ray_eval.analysis.lineage import Lineage
from ray_eval.analysis.regressions import Changes
from ray_eval.cli.main import app
from ray_eval.report.page.writing import page_of
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.schemas import SCHEMAS
from tests.conftest import needs_chromium
from tests.support import browser
from tests.support.stored import add_result


def test_an_empty_store_says_so(tmp_path):
    page = page_of(open_store(str(tmp_path), writes=True))
    assert ("no finished evaluation" in page, "<section" in page) == (True, False)


@needs_chromium
def test_two_hundred_models_stay_short_and_sections_without_data_are_left_out(tmp_path):
    draw = np.random.default_rng(0)
    for number in range(200):
        add_result(tmp_path, f"team/model-{number}", draw.normal(3, 0.1, 40), domains=20)
    store = open_store(str(tmp_path))
    store.write_report(page := page_of(store))
    assert re.findall('<section id="(.*)"', page) == [
        "leaderboard",
        "domains",
        "documents",
        "records",
    ]
    assert len(page.encode()) < 10**6
    with browser.opened(tmp_path / "report.html") as shown:
        assert shown.evaluate("document.documentElement.scrollHeight") < 4000
        rows = shown.locator("#leaderboard tbody tr:visible")
        assert rows.count() == 15
        shown.click("#leaderboard label")
        assert rows.count() == 200


def test_a_line_joins_only_like_results_and_tells_of_those_it_cannot_draw(tmp_path):
    for step, level in enumerate([3, 2.9, 2, 1.9, 800]):
        text = {"corpus_fingerprint": "old" if step < 2 else "new"}
        add_result(tmp_path, f"s{step}", [level] * 10, series="s", step=step, **text)
    page = page_of(open_store(str(tmp_path)))
    for text in "c · version old", "c · version new", "Too high to draw at step 4.":
        assert text in page


def test_each_jobs_last_regressions_are_shown(tmp_path):
    store = open_store(str(tmp_path), writes=True)
    for run, job in enumerate(["first", "second"]):
        rows = [
            add_result(
                tmp_path, f"{job}-{n}", np.linspace(level, level + n / 99, 10), series=job, step=n
            )
            for n, level in enumerate([2, 3, 1])
        ]
        changes = Changes(store, Lineage(indexed_results(store), rows))
        changes.keep(changes.find([(row, None) for row in rows], 0.01), str(run))
        record = {"job": job, "status": "ok", "started_at": rows[0]["listed_at"]}
        store.write_table("runs", str(run), [pl.DataFrame([record], SCHEMAS["runs"])])
    (section,) = re.findall('<section id="regressions".*?</section>', page_of(store), re.S)
    assert ("first-1" in section, "second-1" in section) == (True, True)


@pytest.mark.parametrize("line", [["report"], ["query", "SELECT * FROM changes"]])
def test_a_damaged_file_is_named(tmp_path, line):
    add_result(tmp_path, "m", [3] * 10)
    (tmp_path / "changes/x").mkdir(parents=True)
    (tmp_path / "changes/x/000000.parquet").touch()
    ended = CliRunner().invoke(app, [*line, "--out", str(tmp_path)], catch_exceptions=False)
    assert (ended.exit_code, "changes/x/000000.parquet is damaged" in ended.stderr) == (1, True)
